// What the chat page says, in each language. {} stands for a number.
"use strict";

const TEXTS = {
  en: {
    language: "中文", menu: "Menu", newChat: "New chat", remove: "Delete this chat", settings: "Settings",
    temperature: "Temperature", penalty: "Repetition penalty", maxTokens: "Longest reply", seed: "Seed",
    thinking: "Think first", system: "System prompt", key: "API key", send: "Send", stop: "Stop",
    input: "Enter sends; Shift+Enter starts a new line", hint: "A small model often makes things up.",
    stopped: "Stopped", length: "Cut at the length limit", loop: "Stopped: it was repeating itself",
    broken: "The reply broke off", offline: "Cannot reach the server. Is it still running?",
    waiting: "Waiting for the model…", elsewhere: "Being written in another tab…",
    speed: "{} tokens · {} tokens/s", deleted: "Chat deleted.", undo: "Undo",
    forgot: "The model did not read the start of this chat: it does not fit its context. Turns left out: {}.",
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
    waiting: "正在等待模型…", elsewhere: "正在另一个标签页中生成…",
    speed: "{} 个词元 · 每秒 {} 个", deleted: "对话已删除。", undo: "撤销",
    forgot: "最早的 {} 轮对话超出了上下文长度，模型没有读到。",
    unsaved: "浏览器的存储空间已满，关闭页面后此对话会丢失。删除一些对话即可保存。",
    no_key: "请在“设置”中填写此服务器的 API 密钥。", wrong_key: "API 密钥不正确。",
    long_system: "系统提示词超出了模型的上下文长度，请在“设置”中缩短。",
    shutting_down: "服务器正在关闭。", invalid: "有一项设置超出了允许范围。",
    failed: "服务器未能回答，原因请查看它的日志。",
    queue_full: "服务器繁忙，请稍后再试。",
    context_length_exceeded: "这条消息超出了模型的上下文长度，请缩短后再发送。",
  },
};

let language = navigator.language.startsWith("zh") ? "zh" : "en";

function say(name, ...numbers) {
  return (TEXTS[language][name] ?? "").replaceAll("{}", () => numbers.shift());
}
