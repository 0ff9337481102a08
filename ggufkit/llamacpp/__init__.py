"""All that ggufkit knows of llama.cpp: its architectures, header rules, flags and programs."""
