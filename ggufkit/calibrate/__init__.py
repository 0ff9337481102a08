"""Running a model over a text, to profile it, measure its sensitivities and round it by GPTQ."""
