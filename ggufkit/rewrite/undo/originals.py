from ggufkit.rewrite.recipe import describe_gguf as describe_gguf  # MOVED
