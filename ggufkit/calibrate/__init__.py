"""Running a model over a text, to profile it, measure its sensitivities and round it by GPTQ.

Start at `calibration`, which draws a `sample` of tokens and makes two passes over the model. Both
get each layer's inputs from `activations`: one to measure `sensitivity`, and one for `gptq`.
"""
