// The page's storage. Each chat has a key of its own, and every write starts from what is stored,
// so that two tabs keep each other's work. Later releases must still read all that is written here.
"use strict";

const STORE = "pocketmind.v1.";
const unsaved = new Map(); // what did not fit, by name. It lives on in this tab, and is tried again

function load(name) {
  if (unsaved.has(name)) return structuredClone(unsaved.get(name));
  try {
    return JSON.parse(localStorage.getItem(STORE + name));
  } catch {
    return null;
  }
}

function save(name, value) {
  unsaved.set(name, value);
  for (const [key, waiting] of [...unsaved].reverse()) { // a deletion first makes room for the rest
    try {
      if (waiting === null) localStorage.removeItem(STORE + key);
      else localStorage.setItem(STORE + key, JSON.stringify(waiting));
      unsaved.delete(key);
    } catch {} // it is full, or forbidden: the page shows that while a chat is in `unsaved`
  }
}

const hasUnsavedChats = () => [...unsaved].some(([name, value]) => name.startsWith("chat.") && value);

function savedChats() {
  const names = new Set(unsaved.keys());
  try {
    for (const key of Object.keys(localStorage)) if (key.startsWith(STORE)) names.add(key.slice(STORE.length));
  } catch {}
  const chats = [...names].filter((name) => name.startsWith("chat.")).sort().reverse().map(load);
  return chats.filter((chat) => chat?.messages?.length);
}

const newId = () => `${Date.now()}.${Math.random().toString(36).slice(2, 8)}`;

// Replace a reply by its id, or with null remove it and its question. False if its chat has been deleted.
function saveReply(chatId, replyId, reply) {
  const chat = load(chatId);
  const index = chat?.messages.findIndex((message) => message.id === replyId) ?? -1;
  if (index < 0) return false;
  if (reply) chat.messages[index] = reply;
  else chat.messages.splice(index - 1, 2);
  save(chatId, chat.messages.length ? chat : null);
  return true;
}
