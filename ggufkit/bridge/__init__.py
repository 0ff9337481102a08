"""The C bridge that lets unmodified llama.cpp run paged models, and its launcher."""
