"""Plans of files, and the one streaming writer that carries them out."""
