"""`plan`'s forecasts, given only the model and the context, against llama.cpp on this machine.

    python -m benchmarks.forecasts [--tuning]

llama-completion decodes 128 tokens, and that figure is the median of 3 runs. It then reads a prompt
of 8,000 tokens, once. The figures for a core in ggufkit/plan/arithmetic.py were set by the models
of --tuning, and not by those that are reported.
"""

import re
import statistics
import sys
import tempfile

import ggufkit
from benchmarks.common import CORES, timed
from ggufkit.plan.forecast import PROMPT_TOKENS
from oracles import llama_cpp, models

COMMON = ("--ignore-eos", "-no-cnv", "-t", CORES)


def tokens_per_second(model, phase, *options):
    output = timed(llama_cpp.tool("completion"), "-m", model, *COMMON, *options).output
    return float(re.search(rf"{phase} time.* ([\d.]+) tokens per second", output)[1])


def compare(model):
    decoding = ("  eval", "-p", "It was", "-n", 128, "-c", 512)
    speed = statistics.median(tokens_per_second(model, *decoding) for _ in range(3))
    with tempfile.NamedTemporaryFile("w") as prompt:
        print(" the" * PROMPT_TOKENS, end="", file=prompt, flush=True)
        reading = ("prompt eval", "-f", prompt.name, "-n", 1, "-c", 8192)
        seconds = PROMPT_TOKENS / tokens_per_second(model, *reading)
    forecast = ggufkit.advise(model).answer.forecast
    low, high = forecast.range
    print(
        f"{model.name}: {speed:.0f} tokens per second, forecast {forecast.expected:.0f} "
        f"({low:.0f} to {high:.0f}); the prompt {seconds:.0f} s, forecast "
        f"{forecast.prompt_seconds:.0f}"
    )


if __name__ == "__main__":
    name = "smollm2" if "--tuning" in sys.argv else "granite"
    for each in (models.gguf(name), *(models.quantized(name, k) for k in ("Q8_0", "Q4_K_M"))):
        compare(each)
