"""How near sound outputs come to the limits of `verify`, on whole models, with default flags.

    python -m benchmarks.false_alarms smollm2|granite|fixture [MAKER:TYPE,TYPE...]...

The makers are those of benchmarks/defects.py. With none named it runs them all, which for Granite
takes hours on two cores.
"""

import sys
import tempfile
from pathlib import Path

import ggufkit
from benchmarks.defects import quantize
from oracles import models
from tests.helpers import FIXTURE

PLAIN = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "IQ3_S", "Q2_K")
ALL = (*PLAIN[1:], "IQ3_XXS", "IQ2_M", "IQ2_XXS")
MAKERS = {
    "llama-quantize": PLAIN,
    "llama-quantize+imatrix": ALL,
    "ggufkit": PLAIN,
    "ggufkit+imatrix": ALL,
    "ggufkit+calibrate": ("Q5_K_M", "Q4_K_M", "Q3_K_M", "IQ2_M"),
    "gptq": ("Q4_0",),
}
FOR_THE_FIXTURE = {"llama-quantize+imatrix": PLAIN[1:-1]}  # it refuses the lower types there


def show(maker, verdict):
    _, data, behaviour = (check.measures for check in verdict.checks)
    shares = {"block": data["worst_block"], **data["shares"]}
    shares[f"KLD {behaviour['mean_kld']:.4f}:"] = behaviour["mean_kld"] / behaviour["max_kld"]
    figures = ", ".join(f"{name.removeprefix('data.')} {each:.2f}" for name, each in shares.items())
    print(f"{maker} {Path(verdict.model).stem}: {figures}", flush=True)
    for finding in verdict.findings:
        print(f"  FALSE ALARM [{finding.id}] {finding.message}", flush=True)


def main(name, *chosen):
    source = FIXTURE if name == "fixture" else models.gguf(name)
    pairs = (each.split(":") for each in chosen)
    every = MAKERS | FOR_THE_FIXTURE if name == "fixture" else MAKERS
    print("Each figure is a share of its limit.")
    for maker, kinds in ({maker: kinds.split(",") for maker, kinds in pairs} or every).items():
        with tempfile.TemporaryDirectory() as folder:
            outputs = quantize(maker, kinds, source, models.imatrix(name), Path(folder))
            for verdict in ggufkit.verify(source, outputs).verdicts:
                show(maker, verdict)


if __name__ == "__main__":
    main(*sys.argv[1:])
