"""Weight formats of other projects: MiniMind, transformers, PEFT and GGUF."""
