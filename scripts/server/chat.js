// The chat page. Whatever a user or the model wrote enters it as textContent, never as HTML.
"use strict";

const TEXTS = {
  en: {
    language: "中文", menu: "Menu", newChat: "New chat", remove: "Delete this chat", settings: "Settings",
    temperature: "Temperature", penalty: "Repetition penalty", maxTokens: "Longest reply", seed: "Seed",
    thinking: "Think first", system: "System prompt", key: "API key", send: "Send", stop: "Stop",
    input: "Enter sends; Shift+Enter starts a new line", hint: "A small model often makes things up.",
    stopped: "Stopped", length: "Cut at the length limit", loop: "Stopped: it was repeating itself",
    broken: "The reply broke off", offline: "Cannot reach the server. Is it still running?",
    waiting: "Waiting for the model…", speed: "{} tokens · {} tokens/s", deleted: "Chat deleted.", undo: "Undo",
    forgot: "The model could not read the turns above this line: they do not fit its context.",
    unsaved: "This browser's storage is full, so this chat ends with the tab. Delete some chats to keep it.",
    no_key: "Enter this server's API key under Settings.", wrong_key: "That API key is wrong.",
    long_system: "The system prompt is longer than the model can read. Shorten it under Settings.",
    shutting_down: "The server is shutting down.", invalid: "A setting is out of its range.",
    failed: "The server could not answer. Its log may say why.",
    queue_full: "The server is busy. Try again shortly.",
    context_length_exceeded: "This message is longer than the model can read. Shorten it.",
  },
  zh: {
    language: "English", menu: "菜单", newChat: "新对话", remove: "删除此对话", settings: "设置",
    temperature: "温度", penalty: "重复惩罚", maxTokens: "最长回复", seed: "随机种子",
    thinking: "先思考再回答", system: "系统提示词", key: "API 密钥", send: "发送", stop: "停止",
    input: "Enter 发送，Shift+Enter 换行", hint: "小模型常会编造内容。",
    stopped: "已停止", length: "已达到长度上限", loop: "内容不断重复，已停止",
    broken: "回复中断", offline: "无法连接服务器，请确认它仍在运行。",
    waiting: "正在等待模型…", speed: "{} 个词元 · 每秒 {} 个", deleted: "对话已删除。", undo: "撤销",
    forgot: "此线以上的内容超出了上下文长度，模型没有读到。",
    unsaved: "浏览器的存储空间已满，关闭页面后此对话会丢失。删除一些对话即可保存。",
    no_key: "请在“设置”中填写此服务器的 API 密钥。", wrong_key: "API 密钥不正确。",
    long_system: "系统提示词超出了模型的上下文长度，请在“设置”中缩短。",
    shutting_down: "服务器正在关闭。", invalid: "有一项设置超出了允许范围。",
    failed: "服务器未能回答，原因请查看它的日志。",
    queue_full: "服务器繁忙，请稍后再试。",
    context_length_exceeded: "这条消息超出了模型的上下文长度，请缩短后再发送。",
  },
};

const byId = (id) => document.getElementById(id);
const settings = byId("settings");
const fields = [...settings.elements].filter((field) => field.name);
let language = load("language") ?? (navigator.language.startsWith("zh") ? "zh" : "en");
let chatId = history.state?.chatId ?? load("current") ?? `chat.${newId()}`; // a reloaded tab keeps its own
let running = null; // the reply being written: { chatId, reply, controller, leaving }
let problem = ""; // the name of a text
const deleted = []; // for Undo, the latest last

const say = (name) => TEXTS[language][name] ?? "";
// A double click is one request, though its second half lands on whatever has moved under the pointer.
const once = (action) => (event) => event.detail > 1 || action();

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function drawMessage(message) {
  const live = running !== null && message.id === running.reply.id;
  const { role, reasoning, content, ending, tokens, rate, speed } = live ? running.reply : message;
  const state = live ? (content || reasoning ? "" : say("waiting")) : say(ending);
  const figures = tokens ? say("speed").replace("{}", tokens).replace("{}", rate) : speed;
  const article = element("article", live ? `${role} live` : role);
  article.append(
    element("div", "reasoning", reasoning),
    element("div", "content", content),
    element("div", "note", [state, figures].filter(Boolean).join(" · ")),
  );
  return article;
}

function drawHistoryRow(saved) {
  const row = element("div", saved.id === chatId ? "current" : "");
  const open = element("button", "open", saved.messages[0].content.slice(0, 80));
  const remove = element("button", "remove", "×");
  remove.title = remove.ariaLabel = say("remove");
  open.onclick = once(() => openChat(saved.id));
  remove.onclick = once(() => {
    if (running?.chatId === saved.id) stop();
    deleted.push(loadChat(saved.id) ?? saved);
    deleteChat(saved.id);
    if (saved.id === chatId) chatId = `chat.${newId()}`;
    draw();
  });
  row.append(open, remove);
  return row;
}

// Make a change to the messages, and follow their end unless the user is reading further up.
function keepingThePlace(change) {
  const list = byId("messages");
  const { scrollTop } = list;
  const following = list.scrollHeight - scrollTop - list.clientHeight < 40;
  change();
  list.scrollTop = following ? list.scrollHeight : scrollTop;
}

function draw() {
  keepingThePlace(() => {
    document.documentElement.lang = language === "zh" ? "zh-CN" : "en";
    for (const node of document.querySelectorAll("[data-text]")) node.textContent = say(node.dataset.text);
    byId("input").placeholder = byId("input").ariaLabel = say("input");
    byId("send").hidden = running !== null;
    byId("stop").hidden = running === null;
    byId("error").textContent = say(problem);
    byId("unsaved").hidden = !hasUnsavedChats();
    byId("deleted").hidden = !deleted.length;
    byId("history").replaceChildren(...savedChats().map(drawHistoryRow));

    const messages = loadChat(chatId)?.messages ?? [];
    const nodes = messages.map(drawMessage);
    const firstRead = messages.findLast((message) => "firstRead" in message)?.firstRead;
    if (firstRead) nodes.splice(firstRead, 0, element("p", "forgot", say("forgot")));
    byId("messages").dataset.hint = say("hint");
    byId("messages").replaceChildren(...nodes);
  });
}

function showTheEnd() {
  draw();
  byId("messages").scrollTop = byId("messages").scrollHeight;
}

function rememberChat() {
  save("current", chatId);
  rememberDraft();
}

// This tab's own, through a reload: which chat it shows, and what has not been sent.
function rememberDraft() {
  try {
    history.replaceState({ chatId, draft: byId("input").value }, "");
  } catch {} // Safari limits how often
}

function openChat(id) {
  if (id !== chatId) stop();
  [chatId, problem] = [id, ""];
  rememberChat();
  byId("side").classList.remove("open");
  showTheEnd();
  byId("input").focus();
}

function problemOf(error) {
  if (error instanceof TypeError) return "offline";
  if (error.code === "invalid_api_key") return byId("key").value ? "wrong_key" : "no_key";
  if (error.param === "messages[0]") return "long_system";
  if (error.code === "body_too_large") return "context_length_exceeded";
  console.error(error.message);
  return say(error.code) ? error.code : "failed";
}

async function call(path, options = {}) {
  const key = byId("key").value.replace(/[^!-~]/g, ""); // fetch would throw on any other character
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) byId("key-row").hidden = false;
  const body = await response.json().catch(() => ({}));
  throw body.error ?? { message: `HTTP ${response.status}` };
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw chunk.error;
      yield chunk;
    }
  }
  throw new TypeError("the stream ended early");
}

function requestFor(messages) {
  const system = settings.system.value.trim() ? [{ role: "system", content: settings.system.value }] : [];
  const numbers = fields.filter((field) => field.type === "number" && field.value !== "");
  return {
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
    messages: [...system, ...messages.map(({ role, content }) => ({ role, content }))],
    open_thinking: settings.open_thinking.checked || null, // unticked, the model chooses
    truncation: "auto",
    stream: true,
    stream_options: { include_usage: true },
  };
}

// While it is being written, a reply is stored as broken off: that is what it is if the tab goes.
function saveRunning() {
  const { chatId, reply } = running;
  return saveReply(chatId, { ...reply, ending: reply.ending ?? "broken" });
}

// Leaving breaks the request, and the question must then stay in its chat: the text box is about to go.
function leave() {
  if (!running) return;
  running.leaving = true;
  saveRunning();
}

function stop() {
  if (!running || running.reply.ending !== undefined) return;
  running.reply.ending = "stopped";
  saveRunning();
  running.controller.abort();
}

async function send() {
  const text = byId("input").value;
  if (running || !text.trim()) return;
  if (!settings.checkValidity()) {
    byId("side").classList.add("open");
    settings.querySelector("input:invalid").focus();
    problem = "invalid";
    return draw();
  }
  const question = { role: "user", content: text };
  const messages = [...(loadChat(chatId)?.messages ?? []), question];
  // The model is not shown a question that got no answer.
  const unanswered = (i) => messages[i]?.role === "assistant" && !messages[i].content;
  const places = [...messages.keys()].filter((i) => !unanswered(i) && !unanswered(i + 1));
  const body = JSON.stringify(requestFor(places.map((i) => messages[i])));
  const reply = { role: "assistant", id: newId(), content: "", reasoning: "" };
  running = { chatId, reply, controller: new AbortController() };
  addTurn(chatId, question, { ...reply, ending: "broken" });
  byId("input").value = problem = "";
  rememberChat();
  showTheEnd();

  try {
    await receive(await call("v1/chat/completions", { method: "POST", body, signal: running.controller.signal }), places);
    reply.ending ??= "";
  } catch (error) {
    if (!running.controller.signal.aborted) problem = problemOf(error);
    reply.ending ??= "broken";
  }
  // If nothing was said, the question goes back to be edited: but never over other text, or into another chat.
  const failedAtOnce = ["broken", "stopped"].includes(reply.ending) && !reply.content && !reply.reasoning;
  if (failedAtOnce && !running.leaving && running.chatId === chatId && !byId("input").value) {
    removeTurn(chatId, reply.id);
    byId("input").value = text;
    rememberDraft();
  } else saveRunning();
  running = null;
  draw();
}

async function receive(response, places) {
  const { reply } = running;
  const started = performance.now();
  let savedAt = 0;
  for await (const { choices: [choice], usage, truncated } of chunksOf(response)) {
    reply.content += choice?.delta.content ?? "";
    reply.reasoning += choice?.delta.reasoning_content ?? "";
    reply.firstRead ??= truncated ? places[truncated.messages] : 0;
    if (choice?.finish_reason === "length") reply.ending = choice.stop_reason ?? "length";
    if (usage) {
      reply.tokens = usage.completion_tokens;
      reply.rate = Math.round((1000 * reply.tokens) / (performance.now() - started));
    }
    if (!savedAt || performance.now() - savedAt > 500) {
      if (!saveRunning()) stop(); // another tab has deleted the chat
      if (!savedAt) draw();
      savedAt = performance.now();
    }
    keepingThePlace(() => document.querySelector("article.live")?.replaceWith(drawMessage(reply)));
  }
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    problem = "";
  } catch (error) {
    problem = problemOf(error);
  }
  byId("error").textContent = say(problem); // no more: redrawing would swallow the click that left the field
}

const valueOf = (field) => (field.type === "checkbox" ? "checked" : "value");
for (const field of fields) {
  field[valueOf(field)] = load(field.name) ?? field[valueOf(field)];
  field.oninput = () => save(field.name, field[valueOf(field)]);
}
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("input").onkeydown = (event) => {
  // In a Chinese input method, Enter accepts the candidate. Safari shows that only by keyCode 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
};
byId("language").onclick = () => {
  language = language === "zh" ? "en" : "zh";
  save("language", language);
  draw();
};
byId("send").onclick = (event) => event.detail < 2; // false cancels it
byId("stop").onclick = once(stop);
byId("new").onclick = () => openChat(`chat.${newId()}`);
byId("undo").onclick = once(() => {
  const chat = deleted.pop();
  if (load(chat.id)) chat.id = `chat.${newId()}`; // another tab has since written under its name
  save(chat.id, chat);
  openChat(chat.id);
});
byId("menu").onclick = () => byId("side").classList.toggle("open");
byId("key").onchange = showModel;
addEventListener("storage", draw); // another tab has written
addEventListener("pagehide", leave);
byId("input").value = history.state?.draft ?? "";
byId("input").oninput = rememberDraft;
addEventListener("beforeunload", (event) => {
  leave();
  if (hasUnsavedChats()) event.preventDefault();
});
showTheEnd();
showModel();
