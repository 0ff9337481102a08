"""Rewriting a model: options become a plan of output files, which one writer carries out.

`repack.plan_output` runs the phases in order. `edit` changes keys, `types` and `budget` choose each
tensor's type, `table` rewrites the n-gram table, and `layout` assigns the tensors to files. They
work on a `Draft`, which only describes its bytes, so any mix of changes costs one pass over the
source. `write` makes that pass, and `restore` reverses an exact one by its `recipe`.
"""
