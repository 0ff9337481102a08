"""`plan`'s range, given only the model and the context, against llama.cpp's speed on this machine.

llama-completion decodes 128 tokens, and the figure is the median of 3 runs.
"""

import os
import re
import statistics

import ggufkit
from benchmarks.common import timed
from oracles import llama_cpp, models

PROMPT = ("-p", "It was", "-n", 128, "--ignore-eos", "-no-cnv", "-c", 512, "-t", os.cpu_count())


def tokens_per_second(model):
    output = timed(llama_cpp.tool("completion"), "-m", model, *PROMPT).output
    return float(re.search(r" {2}eval time.* ([\d.]+) tokens per second", output)[1])


if __name__ == "__main__":
    for model in (
        models.gguf("smollm2"), models.gguf("granite"), models.quantized("granite", "Q4_K_M"),
    ):  # fmt: skip
        placement = ggufkit.advise(model, ctx=512).placement
        low, high = placement.forecast.range
        speed = statistics.median(tokens_per_second(model) for _ in range(3))
        place = "inside" if low <= speed <= high else "OUTSIDE"
        assumed = placement.machine.layout.ram_gb_s
        print(f"{model.name}: {speed:.1f}, {place} {low:.0f} to {high:.0f} at {assumed:g} GB/s")
