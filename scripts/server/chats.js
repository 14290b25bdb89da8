// The page's storage. Later releases must still read all that is written here.
//
// A tab sees another's writes a moment late, and cannot lock a key. So a chat's key changes only when a
// turn is added or removed, and a reply, which is saved again and again as it grows, has a key of its own.
// Version 2 of the format added the `reply.` keys, and version 3 the `writing.` keys.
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

const hasUnsavedChats = () => [...unsaved].some(([name, value]) => /^(chat|reply)\./.test(name) && value);

// A message with no key of its own is whole where it stands, as all were in the first release.
function loadChat(id) {
  const chat = load(id);
  const messages = chat?.messages?.map((message) => (message.id && load(`reply.${message.id}`)) || message);
  return messages ? { ...chat, messages } : null;
}

function deleteChat(id) {
  for (const message of load(id)?.messages?.filter((message) => message.id) ?? []) {
    save(`reply.${message.id}`, null);
    markWriting(message.id, false);
  }
  save(id, null);
}

function savedChats() {
  const names = new Set(unsaved.keys());
  try {
    for (const key of Object.keys(localStorage)) if (key.startsWith(STORE)) names.add(key.slice(STORE.length));
  } catch {}
  const chats = [...names].filter((name) => name.startsWith("chat.")).sort().reverse().map(load);
  return chats.filter((chat) => chat?.messages?.length);
}

const newId = () => `${Date.now()}.${Math.random().toString(36).slice(2, 8)}`;
const newChatId = () => `chat.${newId()}`;

// The tab that writes a reply keeps noting the time, so that others can tell it from one that broke off.
// A tab that crashed cannot remove its note. A hidden one may get to renew it only once a minute.
const markWriting = (replyId, writing) => save(`writing.${replyId}`, writing ? Date.now() : null);
const isBeingWritten = (replyId) => Date.now() - (load(`writing.${replyId}`) ?? 0) < 90_000;

function addTurn(chatId, question, reply) {
  save(chatId, { id: chatId, messages: [...(load(chatId)?.messages ?? []), question, reply] });
}

function removeTurn(chatId, replyId) {
  const chat = load(chatId);
  const index = chat?.messages.findIndex((message) => message.id === replyId) ?? -1;
  save(`reply.${replyId}`, null);
  if (index < 0) return;
  chat.messages.splice(index - 1, 2);
  save(chatId, chat.messages.length ? chat : null);
}

// False if its chat has been deleted.
function saveReply(chatId, reply) {
  const wanted = load(chatId)?.messages.some((message) => message.id === reply.id) ?? false;
  save(`reply.${reply.id}`, wanted ? reply : null);
  return wanted;
}
