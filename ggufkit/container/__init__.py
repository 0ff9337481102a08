"""GGUF bytes: the header, the type table, shard sets and atomic files."""
