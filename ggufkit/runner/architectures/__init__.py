"""One module for each family of architectures, named by their rows in `llamacpp.architectures`.

A module defines `block(layer, x)`, which takes the residual through one block. It may also define:

- `begin(layer, embeddings)`, which makes the first residual. By default that is the embeddings.
- `end(layer, x)`, which makes the input of the output matrix. By default it applies `output_norm`.
- `logit_cap(keys)`, which returns the soft cap on the logits. By default there is none.

Multiply by a matrix only with `Layer.linear` or `Layer.linear_by_head`, or else a calibration
will not see its inputs.
"""
