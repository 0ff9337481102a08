"""The gates: `verify` compares outputs with their original, and `validate` checks a release."""
