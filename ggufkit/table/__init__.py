"""The hashed n-gram table: its hash, profiles, row order, pages, reader and writer."""
