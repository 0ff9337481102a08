"""How near llama-quantize's outputs come to the limits of `verify`, on whole real models.

    python -m benchmarks.false_alarms smollm2|granite [TYPE]...

With no types named it runs them all, which for Granite takes over an hour on two cores.
"""

import sys

import ggufkit
from benchmarks.common import WORK, remove, timed, verdict
from oracles import llama_cpp, models

USUAL = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M")
NEED_IMATRIX = ("IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS")


def judge(name, kind):
    source, outputs = models.gguf(name), {}
    for given in ((), ("--imatrix", models.imatrix(name)))[kind in NEED_IMATRIX :]:
        label = f"{kind} with{'' if given else 'out'} an imatrix"
        outputs[label] = WORK / f"alarm-{len(outputs)}.gguf"
        timed(llama_cpp.tool("quantize"), *given, source, outputs[label], kind)
    report = ggufkit.verify(
        source, list(outputs.values()), skip=() if kind in USUAL else ["behaviour"]
    )
    for label, result in zip(outputs, report.verdicts, strict=True):
        _, data, behaviour = (check.measures for check in result.checks)
        print(f"{label}: {'passed' if result.passed else result.findings}")
        verdict("  worst block", data["worst_block"], at_most=1, unit=" of its limit")
        if behaviour:
            share = behaviour["mean_kld"] / behaviour["max_kld"]
            verdict(f"  KLD {behaviour['mean_kld']:.4f}", share, at_most=1, unit=" of its limit")
    remove("alarm")


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or (*USUAL, "IQ3_S", "Q2_K", *NEED_IMATRIX):
        judge(sys.argv[1], each)
