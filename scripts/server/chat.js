// The chat page's state, and what each action of the user does to it.
"use strict";

const settings = byId("settings");
const fields = [...settings.elements].filter((field) => field.name);
// The chat on the screen, or null for a new one. A reloaded tab keeps its own.
let chatId = history.state ? history.state.chatId : load("current");
const runs = new Map(); // by chat, the replies this tab is writing: { chatId, reply, controller, leaving }
const problems = new Map(); // by chat, the name of a text
const deleted = []; // for Undo, the latest last
let undoTimer;
let model = {}; // as /v1/models describes it; empty while the server does not answer

// What is not known to be useless is offered.
const isChatModel = () => model.is_chat !== false;
const mayThink = () => model.thinks !== false;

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

function showChat(id) {
  problems.delete(chatId); // it has been seen
  chatId = id;
  rememberChat();
  byId("side").classList.remove("open");
  showTheEnd();
}

function openChat(id) {
  showChat(id);
  byId("input").focus();
}

function removeChat(id) {
  stop(runs.get(id));
  const chat = loadChat(id);
  if (chat) deleted.push(chat);
  deleteChat(id);
  if (id === chatId) chatId = null;
  offerUndo();
  draw();
}

function offerUndo() {
  clearTimeout(undoTimer);
  undoTimer = setTimeout(() => {
    deleted.length = 0;
    draw();
  }, 10_000);
}

// On a phone the settings are behind the menu.
function showSetting(field) {
  byId("side").classList.add("open");
  draw(); // first, for a notice takes room from the panel
  field.focus();
}

function report(id, error) {
  problems.set(id, problemOf(error));
  if (error.code === "invalid_api_key") byId("key-row").hidden = false;
  if (problems.get(id) === "long_system" && id === chatId) showSetting(settings.system);
}

function problemOf(error) {
  if (error instanceof TypeError) return "offline";
  if (error.code === "invalid_api_key") return byId("key").value ? "wrong_key" : "no_key";
  if (error.param === "messages[0]") return "long_system";
  console.error(error.message);
  return say(error.code) ? error.code : "failed";
}

// A reply that never left its thought has said nothing else, so there the thought stands for the answer.
const wordsOf = (message) => message.content || message.reasoning;

function requestFor(messages) {
  const content = settings.system.value;
  const system = isChatModel() && content.trim() ? [{ role: "system", content }] : [];
  const numbers = fields.filter((field) => field.type === "number" && field.value !== "");
  return {
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
    messages: [...system, ...messages.map((message) => ({ role: message.role, content: wordsOf(message) }))],
    open_thinking: (mayThink() && settings.open_thinking.checked) || null, // unticked, the model chooses
    truncation: "auto",
    stream: true,
    stream_options: { include_usage: true },
  };
}

// While it is being written, a reply is stored as broken off: that is what it is if the tab goes.
const saveRun = ({ chatId, reply }) => saveReply(chatId, { ...reply, ending: reply.ending ?? "broken" });

// Leaving breaks the requests, and a question must then stay in its chat: the text box is about to go.
function leave() {
  for (const run of runs.values()) {
    run.leaving = true;
    saveRun(run);
    markWriting(run.reply.id, false);
  }
}

function stop(run) {
  if (!run || run.reply.ending !== undefined) return;
  run.reply.ending = "stopped";
  saveRun(run);
  run.controller.abort();
}

async function send() {
  byId("input").focus();
  const text = byId("input").value;
  if (runs.has(chatId) || !text.trim()) return;
  if (!settings.checkValidity()) {
    problems.set(chatId, "invalid");
    return showSetting(settings.querySelector("input:invalid"));
  }
  const earlier = loadChat(chatId)?.messages ?? [];
  const question = { role: "user", content: text };
  const reply = { role: "assistant", id: newId(), content: "", reasoning: "" };
  // A chat is named at its first message, so that two tabs that are both empty never share one.
  const run = { chatId: earlier.length ? chatId : newChatId(), reply, controller: new AbortController() };
  runs.set(run.chatId, run);
  markWriting(reply.id, true);
  addTurn(run.chatId, question, { ...reply, ending: "broken" });
  byId("input").value = "";
  showChat(run.chatId);

  await receive(run, [...earlier, question]);
  // If nothing was said, the question goes back to be edited: but not over other text, or into another chat.
  const failedAtOnce = ["broken", "stopped"].includes(reply.ending) && !wordsOf(reply);
  if (failedAtOnce && !run.leaving && run.chatId === chatId && !byId("input").value) {
    removeTurn(chatId, reply.id);
    byId("input").value = text;
    rememberDraft();
  } else saveRun(run);
  markWriting(reply.id, false);
  runs.delete(run.chatId);
  draw();
}

async function receive(run, messages) {
  const { reply, controller: { signal } } = run;
  const saving = setInterval(() => {
    if (saveRun(run)) markWriting(reply.id, true);
    else stop(run); // another tab has deleted the chat
  }, 500);
  try {
    await askModel(signal);
    byId("key-row").hidden = true; // the key, if any, is right
    draw();
    const sent = isChatModel() ? messages.filter(wordsOf) : messages.slice(-1);
    const options = { method: "POST", body: JSON.stringify(requestFor(sent)), signal };
    const response = await call("v1/chat/completions", byId("key").value, options);
    const started = performance.now();
    for await (const { choices: [choice], usage, truncated } of chunksOf(response)) {
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning_content ?? "";
      reply.firstRead ??= truncated ? messages.indexOf(sent[truncated.messages]) : 0;
      if (choice?.finish_reason === "length") reply.ending = choice.stop_reason ?? "length";
      if (usage) {
        reply.tokens = usage.completion_tokens;
        reply.rate = Math.round((1000 * reply.tokens) / (performance.now() - started));
      }
      drawReplySoon();
    }
    reply.ending ??= "";
  } catch (error) {
    if (!signal.aborted) report(run.chatId, error);
    reply.ending ??= "broken";
  }
  clearInterval(saving);
}

// The server may be restarted with another model at any time, so this is asked again and again.
async function askModel(signal) {
  try {
    const { data } = await (await call("v1/models", byId("key").value, { signal })).json();
    if (!model.id) for (const [id, problem] of problems) if (problem === "offline") problems.delete(id);
    model = data[0];
  } catch (error) {
    if (!signal?.aborted) model = {};
    throw error;
  }
}

// The user did not ask, so a failure only corrects a notice that the server is away.
const refreshModel = () =>
  askModel().catch((error) => problems.get(chatId) === "offline" && report(chatId, error)).then(draw);

function connect() {
  problems.clear(); // now, for by the time of the answer there may be a newer one
  askModel().catch((error) => report(chatId, error)).then(draw);
}

const valueOf = (field) => (field.type === "checkbox" ? "checked" : "value");

// Tabs share the settings and the chats, so both are read again whenever another tab has written.
function showStored() {
  language = load("language") ?? language;
  for (const field of fields) {
    const stored = load(field.name);
    if (stored !== null && stored !== field[valueOf(field)]) field[valueOf(field)] = stored;
  }
  draw();
}

for (const field of fields) field.oninput = () => save(field.name, field[valueOf(field)]);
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
byId("stop").onclick = once(() => {
  stop(runs.get(chatId));
  byId("input").focus();
});
byId("new").onclick = () => openChat(null);
byId("undo").onclick = once(() => {
  const chat = deleted.pop();
  if (load(chat.id)) chat.id = newChatId(); // another tab has since written under its name
  save(chat.id, chat);
  offerUndo(); // for those deleted before it
  openChat(chat.id);
});
byId("menu").onclick = () => byId("side").classList.toggle("open");
byId("key").onchange = connect;
addEventListener("storage", showStored);
setInterval(draw, 10_000); // a tab that crashes in mid-reply sends no event
addEventListener("focus", refreshModel);
setInterval(() => document.hidden || refreshModel(), 10_000);
addEventListener("pagehide", leave);
byId("input").value = history.state?.draft ?? "";
byId("input").oninput = rememberDraft;
addEventListener("beforeunload", (event) => {
  leave();
  if (hasUnsavedChats()) event.preventDefault();
});
rememberDraft();
showStored();
showTheEnd();
connect();
