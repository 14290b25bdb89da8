"""From a prompt to text: sampling, the KV cache and the batched generator."""
