"""Turn text, data sets and chat logs into token ids, with the tokenizer that a GGUF holds."""
