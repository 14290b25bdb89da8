// The chat page's calls to the server.
"use strict";

async function call(path, key, options = {}) {
  const headers = {
    "Content-Type": "application/json",
    Authorization: `Bearer ${key.replace(/[^!-~]/g, "")}`, // fetch would throw on any other character
    "X-PocketMind-Page": "1", // so that the server knows its own page behind any proxy: see callers.py
  };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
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
