"""GGUF files as bytes: headers, tensor types, shard sets, and reading and writing them safely."""
