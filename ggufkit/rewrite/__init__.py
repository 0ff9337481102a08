"""Rewriting a model: the options are turned into a plan of output files, which is then written.

`repack.plan_output` runs the planning phases in order. `edit` changes metadata keys, `types` and
`budget` choose each tensor's type, `table` rewrites the n-gram table, and `layout` assigns the
tensors to files. The phases work on a `Draft`, which describes the output without holding its data,
so any combination of changes costs one pass over the source. `write` makes that pass. `restore`
reverses an exact rewrite, from the information that `recipe` saved.
"""
