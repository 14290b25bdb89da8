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
    unsaved: "This browser could not save the history. Delete some chats.",
    invalid_api_key: "Enter this server's API key under Settings.",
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
    unsaved: "浏览器无法保存历史记录，请删除一些对话。",
    invalid_api_key: "请在“设置”中填写此服务器的 API 密钥。",
    queue_full: "服务器繁忙，请稍后再试。",
    context_length_exceeded: "这条消息超出了模型的上下文长度，请缩短后再发送。",
  },
};
const STORE = "pocketmind.v1."; // each chat has a key of its own, so that two tabs keep each other's

const byId = (id) => document.getElementById(id);
const settings = byId("settings");
const fields = [...settings.elements].filter((field) => field.name);
let language = load("language") ?? (navigator.language.startsWith("zh") ? "zh" : "en");
let chat = load(load("current")) ?? newChat();
let running = null; // the AbortController of the reply being written

const say = (name) => TEXTS[language][name] ?? "";

function load(name) {
  try {
    return JSON.parse(localStorage.getItem(STORE + name));
  } catch {
    return null;
  }
}

function save(name, value) {
  try {
    if (value === null) localStorage.removeItem(STORE + name);
    else localStorage.setItem(STORE + name, JSON.stringify(value));
  } catch {
    byId("error").textContent ||= say("unsaved");
  }
}

function savedChats() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(STORE + "chat."));
    return keys.sort().reverse().map((key) => load(key.slice(STORE.length))).filter(Boolean);
  } catch {
    return [];
  }
}

function newChat() {
  return { id: `chat.${Date.now()}`, messages: [] };
}

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function drawMessage(message) {
  const article = element("article", message.role);
  const note = [say(message.ending), message.speed].filter(Boolean).join(" · ");
  article.append(
    element("div", "reasoning", message.reasoning),
    element("div", "content", message.content),
    element("div", "note", note),
  );
  return article;
}

function drawHistoryRow(saved) {
  const row = element("div", saved.id === chat.id ? "current" : "");
  const open = element("button", "open", saved.messages[0].content.slice(0, 80));
  const remove = element("button", "remove", "×");
  remove.title = remove.ariaLabel = say("remove");
  open.onclick = () => openChat(saved.id === chat.id ? chat : (load(saved.id) ?? newChat()));
  remove.onclick = () => {
    save(saved.id, null);
    if (saved.id !== chat.id) return draw();
    chat.messages = []; // or a reply still being written would save it again
    openChat(newChat());
  };
  row.append(open, remove);
  return row;
}

function draw() {
  document.documentElement.lang = language === "zh" ? "zh-CN" : "en";
  for (const node of document.querySelectorAll("[data-text]")) node.textContent = say(node.dataset.text);
  byId("language").textContent = say("language");
  byId("input").placeholder = byId("input").ariaLabel = say("input");
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  byId("history").replaceChildren(...savedChats().map(drawHistoryRow));
  byId("messages").dataset.hint = say("hint");
  byId("messages").replaceChildren(...chat.messages.map(drawMessage));
  byId("messages").scrollTop = byId("messages").scrollHeight;
}

function drawLastMessage() {
  const list = byId("messages");
  const following = list.scrollHeight - list.scrollTop - list.clientHeight < 40; // not reading further up
  list.lastChild.replaceWith(drawMessage(chat.messages.at(-1)));
  if (following) list.scrollTop = list.scrollHeight;
}

function openChat(other) {
  if (other !== chat) running?.abort();
  chat = other;
  save("current", chat.id);
  byId("error").textContent = "";
  byId("side").classList.remove("open");
  draw();
  byId("input").focus();
}

function showError(error) {
  const message = error instanceof TypeError ? say("offline") : say(error.code) || error.message;
  byId("error").textContent = message;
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
    open_thinking: settings.open_thinking.checked,
    truncation: "auto",
    stream: true,
    stream_options: { include_usage: true },
  };
}

async function send() {
  const text = byId("input").value;
  if (running || !text.trim()) return;
  if (!settings.checkValidity()) {
    byId("side").classList.add("open");
    return settings.reportValidity();
  }
  const own = chat; // the user may open another before this reply ends
  own.messages = load(own.id)?.messages ?? own.messages; // another tab may have added to it
  own.messages.push({ role: "user", content: text });
  const body = JSON.stringify(requestFor(own.messages));
  const reply = { role: "assistant", content: "", reasoning: "", ending: "" };
  own.messages.push(reply);
  running = new AbortController();
  byId("input").value = byId("error").textContent = "";
  draw();

  const started = performance.now();
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices: [choice], usage } of chunksOf(response)) {
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning_content ?? "";
      if (choice?.finish_reason === "length") reply.ending = choice.stop_reason ?? "length";
      if (usage) {
        const rate = (1000 * usage.completion_tokens) / (performance.now() - started);
        reply.speed = `${usage.completion_tokens} tokens · ${Math.round(rate)} tokens/s`;
      }
      if (own === chat) drawLastMessage();
    }
  } catch (error) {
    reply.ending = running.signal.aborted ? "stopped" : "broken";
    if (!running.signal.aborted) showError(error);
    if (!reply.content && !reply.reasoning) { // nothing was said, so hand the question back
      own.messages.splice(-2);
      byId("input").value ||= text;
    }
  }
  running = null;
  save(own.id, own.messages.length ? own : null);
  save("current", chat.id);
  draw();
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    byId("error").textContent = "";
  } catch (error) {
    showError(error);
  }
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
byId("stop").onclick = () => running?.abort();
byId("new").onclick = () => openChat(newChat());
byId("menu").onclick = () => byId("side").classList.toggle("open");
byId("key").onchange = showModel;
draw();
showModel();
