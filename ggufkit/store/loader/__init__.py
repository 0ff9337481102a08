"""What llama.cpp asks of a file's header before it runs it, as of f5e6915c2."""
