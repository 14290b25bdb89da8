"""What a user of transformers sees in exported folders. Run as a script, it serves another version."""

import json
import sys

import torch
import transformers


@torch.no_grad()
def observe(folder, ids, texts, conversations):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [
        tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        for messages, tools in conversations
    ]
    inputs = tokenizer(prompts[0], return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return {
        "version": transformers.__version__,
        "complaints": [*loading["missing_keys"], *loading["unexpected_keys"]],
        "logits": model(torch.tensor(ids)).logits.tolist(),
        "ids": tokenizer(texts).input_ids,
        "prompts": prompts,
        "prompt_ids": inputs.input_ids[0].tolist(),
        "reply": reply.tolist(),
    }


if __name__ == "__main__":
    json.dump([observe(**job) for job in json.load(sys.stdin)], sys.stdout)
