"""The steps of `repack`. Each takes a draft and a request, and returns a draft."""
