"""One module for each family of architectures. `llamacpp.architectures` says which to use.

A module defines `block(layer, x)`, which takes the residual through one block. It may also define:

- `begin(layer, embeddings)`, which returns the initial residual. By default that is the embeddings.
- `end(layer, x)`, which returns the input of the output matrix. The default is `output_norm`.
- `logit_cap(keys)`, which returns the soft cap on the logits. By default there is none.

Multiply by a matrix only with `Layer.linear` or `Layer.linear_by_head`, since that is how
calibration records the matrix's inputs.
"""
