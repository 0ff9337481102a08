"""A ladder of Granite in one run, against llama-quantize once for each rung.

    python -m benchmarks.ladder [--speed]

Both sides have an imatrix, all cores and a warm source, and end with a sync. It takes about 30
minutes on two cores and 12 GiB of disk. --speed leaves out the quality.
"""

import sys

from benchmarks.common import WORK, remove, verdict
from benchmarks.encoders import own, peer
from benchmarks.quality import Judge
from ggufkit.container.model import open_model
from ggufkit.quant.imatrix import read_imatrix
from oracles import models

RUNGS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_M", "IQ2_M")


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    source, imatrix = models.gguf("granite"), models.imatrix("granite")
    seconds = 0.0
    for rung in RUNGS:
        slow = peer("--imatrix", imatrix, source, rung, output=WORK / f"granite-their-{rung}.gguf")
        print(f"{rung}: llama-quantize {slow}", flush=True)
        seconds += slow.seconds
    fast = own("--imatrix", imatrix, source, *RUNGS, "-o", WORK)
    print(f"the ladder: llama-quantize {seconds:.0f} s; ours {fast}")
    verdict("  speed", seconds / fast.seconds, at_least=15)
    if "--speed" not in sys.argv:
        judge, weights = Judge(model := open_model(source)), read_imatrix(imatrix, model)
        for rung in RUNGS:
            print(rung)
            names = (f"granite-their-{rung}.gguf", f"granite-{rung}.gguf")
            judge.compare(*(open_model(WORK / name) for name in names), weights)
    remove("granite")


if __name__ == "__main__":
    main()
