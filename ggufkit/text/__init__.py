"""The tokenizer held in a GGUF, and corpus readers."""
