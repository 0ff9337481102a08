"""One module for each family of architectures. Each reads like its block diagram."""
