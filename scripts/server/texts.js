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
    context: "Cut: the model's context is full. The prompt and the reply share it",
    unanswered: "It ended without an answer. This model may never have learned to think",
    forgot: "To leave room for this reply, the model did not read the start of this chat. Turns left out: {}.",
    pretrained: "This model is only pretrained: it continues your text, and reads no earlier messages.",
    unsaved: "This browser's storage is full, so this chat ends with the tab. Delete some chats to keep it.",
    no_key: "Enter this server's API key below.", wrong_key: "That API key is wrong.",
    long_system: "The system prompt leaves the model no room to answer. Shorten it under Settings.",
    shutting_down: "The server is shutting down.", invalid: "A setting is out of its range.",
    failed: "The server could not answer. Its log may say why.",
    queue_full: "The server is busy. Try again shortly.",
    context_length_exceeded: "This message is longer than the model can read, counting any system prompt. Shorten it.",
    body_too_large: "This chat is too long to send. Shorten the message, or start a new chat.",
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
    context: "模型的上下文已满，回复被截断。提示词和回复共用这个上下文",
    unanswered: "模型没有给出回答就结束了，它可能没有学过思考",
    forgot: "为了给这条回复留出空间，模型没有读最早的 {} 轮对话。",
    pretrained: "此模型只经过预训练：它会续写你的文字，不会读之前的消息。",
    unsaved: "浏览器的存储空间已满，关闭页面后此对话会丢失。删除一些对话即可保存。",
    no_key: "请在下方填写此服务器的 API 密钥。", wrong_key: "API 密钥不正确。",
    long_system: "系统提示词超出了可用的长度，模型没有空间回答。请在“设置”中缩短。",
    shutting_down: "服务器正在关闭。", invalid: "有一项设置超出了允许范围。",
    failed: "服务器未能回答，原因请查看它的日志。",
    queue_full: "服务器繁忙，请稍后再试。",
    context_length_exceeded: "这条消息（连同系统提示词）超出了模型的上下文长度，请缩短后再发送。",
    body_too_large: "此对话太长，无法发送。请缩短消息或新建对话。",
  },
};

let language = navigator.language.startsWith("zh") ? "zh" : "en";

function say(name, ...numbers) {
  return (TEXTS[language][name] ?? "").replaceAll("{}", () => numbers.shift());
}
