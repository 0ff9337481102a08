"""The hashed n-gram table: its hash, profiles, row order and pages."""
