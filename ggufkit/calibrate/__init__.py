"""Running a model over a text, to profile it, measure its sensitivities and quantize it by GPTQ.

Start at calibration.py. It picks tokens (sample.py) and makes two kinds of pass over the model: one
in sensitivity.py and one in sequential.py. Both get each layer's inputs from activations.py.
"""
