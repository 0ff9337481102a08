"""The release gates. `verify` compares outputs with their original, and `validate` needs none."""
