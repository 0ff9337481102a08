"""Which planted defects the data level of `verify` catches and names, in files of every type.

    python -m benchmarks.defects smollm2|granite|table [MAKER]...

A real model's first blocks get a defect in each of many matrices. That copy is quantized, and
verified against the clean one. A defect counts as caught if a finding names its tensor, and its
expert if it is one expert's. A finding about any other tensor is a false alarm.
"""

import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ggufkit
from benchmarks.common import GGUFKIT, timed
from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.container.types import TYPES
from oracles import llama_cpp, models
from tests.defects import DEFECTS, EXPERT, TABLE_DEFECTS, planted, values_of
from tests.gptq import gptq_file
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, parts_of, write_gguf

PLAIN = ("Q8_0", "Q6_K", "Q5_K", "Q5_0", "Q4_K", "Q4_0", "IQ4_XS", "Q3_K", "IQ3_S", "Q2_K")
ALL = (*PLAIN, "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS")
MAKERS = {
    "llama-quantize": PLAIN,
    "llama-quantize+imatrix": ALL,
    "ggufkit": PLAIN,
    "ggufkit+imatrix": ALL,
    "ggufkit+calibrate": ("Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "IQ3_XXS", "IQ2_M"),
    "gptq": ("Q4_0",),
}
ROTATED = {"ggufkit+rotate+calibrate": ("Q5_K", "Q4_K", "IQ4_XS", "Q3_K")}  # SmolLM2 allows it.
TUNED = "another fine-tune"
_BLOCKS, _EXPERTS = {"smollm2": 10, "granite": 4}, 8
_ONE_TYPE = ("--pure", "--token-embedding-type", "Q8_0")


@dataclass(frozen=True)
class Trial:
    maker: str
    type: str  # of the tensor, which may not be the file's
    bits: float
    defect: str | None
    named: bool


def excerpt(path, blocks):
    """The first blocks, and their first experts, of a model or of its imatrix."""
    metadata, tensors = parts_of(path)
    kept = {name: each for name, each in tensors.items() if (block_of(name) or 0) < blocks}
    for name, (kind, shape, data) in kept.items():
        if "_exps" in name or name.endswith("ffn_gate_inp.weight"):
            kept[name] = kind, (*shape[:-1], _EXPERTS), data[: len(data) // shape[-1] * _EXPERTS]
    sizes = {"block_count": blocks, "expert_count": _EXPERTS, "expert_used_count": 2}
    own = {key: u32(sizes[end]) for key in metadata if (end := key.partition(".")[2]) in sizes}
    return metadata | own, kept


def victims_of(tensors, defects):
    """Two for each defect: the first from the experts, or from matrices that every type fits."""
    matrices = [n for n, (kind, shape, _) in tensors.items() if kind == "F16" and "blk." in n]
    order = [matrices[i] for i in np.random.default_rng(0).permutation(len(matrices))]
    experts = [name for name in order if "_exps" in name]
    favoured, victims = experts or [name for name in order if tensors[name][1][0] % 256 == 0], {}
    for defect in defects:
        if experts or "expert" not in defect:
            second = experts if "expert" in defect else [n for n in order if n not in favoured]
            for pool in (favoured, second):
                victims[next(name for name in pool if name not in victims)] = defect
    return victims


def quantize(maker, kinds, source, imatrix, folder, *options):
    program, *given = maker.split("+")
    aids = {"imatrix": ("--imatrix", imatrix)}
    aids["calibrate"] = "--calibrate", CALIBRATION, "--calibrate-tokens", 4096
    aids["rotate"] = ("--rotate",)
    options += tuple(word for aid in given for word in aids[aid])
    if program == "ggufkit":
        timed(*GGUFKIT, "quantize", source, *kinds, *options, "-o", f"{folder}/")
    if program == "gptq":
        gptq_file(source, folder / "Q4_0.gguf")
    for kind in kinds if program == "llama-quantize" else ():
        timed(llama_cpp.tool("quantize"), *options, source, folder / f"{kind}.gguf", kind)
    return sorted(folder.glob("*.gguf"))


def messages_about(clean, output):
    (verdict,) = ggufkit.verify(clean, output, skip="behaviour").verdicts
    return [finding.message for finding in verdict.findings if finding.severity == "error"]


def trials(name, makers, folder, tuned=False):
    metadata, tensors = excerpt(models.gguf(name), _BLOCKS[name])
    clean = write_gguf(folder / "clean.gguf", metadata, tensors)
    imatrix = write_gguf(folder / "imatrix.gguf", *excerpt(models.imatrix(name), _BLOCKS[name]))
    victims = victims_of(tensors, [*DEFECTS, TUNED] if tuned else DEFECTS)
    other = excerpt(models.base_of(name), _BLOCKS[name])[1] if tuned else {}
    damage = {
        victim: other[victim] if defect == TUNED else planted(tensors[victim], DEFECTS[defect])
        for victim, defect in victims.items()
    }
    for victim in (each for each, defect in victims.items() if defect == TUNED):
        old, new = values_of(tensors[victim]), values_of(damage[victim])
        print(f"{TUNED} moves {victim} by {np.linalg.norm(new - old) / np.linalg.norm(old):.1%}")
    source = write_gguf(folder / "damaged.gguf", metadata, tensors | damage)
    for maker, kinds in makers.items():
        (made := folder / "made").mkdir()
        for output in quantize(maker, kinds, source, imatrix, made, *_ONE_TYPE):
            messages = messages_about(clean, output)
            for tensor in open_model(output).tensors.values():
                defect = victims.get(tensor.name)
                place = f"{tensor.name},"
                if defect and "expert" in defect:
                    place += f" expert {EXPERT},"
                about = [message for message in messages if message.startswith(place)]
                if about and not defect:
                    print(f"FALSE ALARM at {tensor.type.name}, by {maker}: {about[0]}")
                if tensor.type.quantized:
                    yield Trial(maker, tensor.type.name, tensor.type.bits, defect, bool(about))
        shutil.rmtree(made)


def table_commands(source, output):
    """The maker, the table's type, and the command."""
    for kind in ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL"):
        words = "--tensor-type", f"{TABLE}={kind}", source, output, "Q8_0"
        yield "llama-quantize", kind, (llama_cpp.tool("quantize"), *words)
    repack = *GGUFKIT, "repack", source, "-o", output, "--table-type"
    for kind in ("Q8_0", "IQ4_NL"):
        yield "ggufkit", kind, (*repack, kind)
    for kind in ("Q8_0", "Q4_K", "IQ3_S", "IQ3_XXS"):
        yield "ggufkit, paged", kind, (*repack, kind, "--cluster-ngrams", "--corpus", HELD_OUT)


def table_trials(folder):
    metadata, tensors = parts_of(FIXTURE)
    for defect in (None, *TABLE_DEFECTS):
        damage = {TABLE: planted(tensors[TABLE], TABLE_DEFECTS[defect])} if defect else {}
        source = write_gguf(folder / "source.gguf", metadata, tensors | damage)
        for maker, kind, command in table_commands(source, folder / "out.gguf"):
            timed(*command)
            messages = messages_about(FIXTURE, folder / "out.gguf")
            named = any(each.startswith(("the table, in", "table row")) for each in messages)
            yield Trial(maker, kind, TYPES[kind].bits, defect, named if defect else bool(messages))
            for path in folder.glob("out[.-]*"):
                path.unlink()


def report(results):
    for maker in dict.fromkeys(each.maker for each in results):
        own = [each for each in results if each.maker == maker]
        sound = [each.named for each in own if not each.defect]
        print(f"{maker}: {sum(sound)} false alarms in {len(sound)} sound tensors")
        for label, fine in (("from 3 bits up", True), ("below 3 bits", False)):
            if planted := [each for each in own if each.defect and (each.bits >= 3) == fine]:
                print(f"  {label}: {sum(each.named for each in planted)} of {len(planted)} caught")
            for what, count in Counter((t.defect, t.type) for t in planted if not t.named).items():
                print(f"    missed {count}: {' at '.join(what)}")


def main(name, *makers):
    with tempfile.TemporaryDirectory() as folder:
        known = MAKERS | (ROTATED if name == "smollm2" else {})
        chosen = {maker: known[maker] for maker in makers or known}
        if name == "table":
            report(list(table_trials(Path(folder))))
        else:
            report(list(trials(name, chosen, Path(folder), tuned=name in models.BASES)))


if __name__ == "__main__":
    main(*sys.argv[1:])
