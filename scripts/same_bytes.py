"""Run a matrix of writing commands with another commit and with this tree, and compare the models.

    python -m scripts.same_bytes COMMIT [--only REGEX] [--keep FOLDER] [--ignore-key KEY]...
    python -m scripts.same_bytes COMMIT --wine

Use it to prove that a change moves code and nothing else. Each command gets the same inputs on
both sides: those that the other commit wrote. With --keep, those are written once for many runs.
With --wine, this tree runs on Windows, and the calibrations are left out.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement

from ggufkit.container.header import read_header
from oracles import wine
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, imatrix_for, tensor_bytes

ROOT = Path(__file__).resolve().parent.parent
CLUSTER = "--cluster-ngrams --profile ../counts --hot-gib 0.002"
TIGHT = "--ram-gib 0.012 --reserve-gib 0 --ctx 16 --layout hdd"
CALIBRATE = "--calibrate ../calibration.txt --calibrate-tokens 1024"
# A name, and a command. A later command reads an earlier one's output as ../NAME.
MATRIX = {
    "synth": "synth --rows-per-head 3000",
    "deepseek": "synth --arch deepseek41 --rows-per-head 2000",
    "fp8": "synth --rows-per-head 3000 --table-type F8_E4M3",
    "set": "repack ../model.gguf --set general.name=Mine --set a:i16[]=[1,-2]",
    "shards": "split ../model.gguf --max-size 18M",
    "merged": "merge ../shards",
    "shard-set": "repack ../shards --set general.name=Mine",
    "int4": "quantize ../model.gguf int4",
    "iq3": "quantize ../model.gguf iq3 --imatrix ../imatrix",
    "pure": "quantize ../shards Q4_K --pure --tensor-type _exps=Q5_0",
    "again": "quantize ../int4 Q2_K --table-type Q8_0",
    "counted": "repack ../model.gguf --imatrix ../imatrix",
    "embedded": "repack ../model.gguf --corpus ../calibration.txt --public-corpus",
    "by-embedded": "repack ../embedded --cluster-ngrams --hot-gib 0.001",
    "paged": f"repack ../model.gguf {CLUSTER}",
    "by-corpus": "repack ../model.gguf --cluster-ngrams --corpus ../calibration.txt",
    "with-text": f"repack ../shards {CLUSTER} --text ../held-out.txt",
    "starter": "repack ../synth --cluster-ngrams --hot-gib 0.001 --max-profiled-rows 9000",
    "paged-deepseek": "repack ../deepseek --cluster-ngrams --layout hdd",
    "paged-fp8": "repack ../fp8 --cluster-ngrams --table-type int4",
    "reordered": "repack ../by-corpus --cluster-ngrams --profile ../counts",
    "recut": "repack ../paged --hot-gib 0.0005",
    "carried": "quantize ../paged Q8_0",
    "small-table": "repack ../synth --table-type iq3",
    "unpaged": "repack ../small-table --table-type F16",
    "mixed": f"repack ../model.gguf {CLUSTER} --table-type iq3 --hot-type Q8_0",
    "dropped": "repack ../model.gguf --table-type drop --profile ../counts",
    "table": "repack ../model.gguf --table-only --table-type F16",
    "paged-table": "repack ../paged --table-only",
    "donated": f"repack ../model.gguf --table-from ../table/m.gguf {CLUSTER}",
    "target": "repack ../int4 --target ../engine.toml",
    "roomy": "split ../model.gguf --ram-gib 32",
    "tight": f"split ../counted {TIGHT} --max-size 18M",
    "tight-paged": f"split ../paged {TIGHT}",
    "everything": f"split ../model.gguf {TIGHT} --cluster-ngrams --profile ../counts --type int4",
    "trellis": f"repack ../model.gguf {CLUSTER} --table-type trellis3",
    "iq2": "quantize ../model.gguf IQ2_M --imatrix ../imatrix",
    "iq1": "quantize ../model.gguf IQ1_M --imatrix ../imatrix",
    "size": "quantize ../model.gguf --size 7M",
    "bpw": "quantize ../model.gguf --bpw 4 --imatrix ../imatrix",
    "paged-size": "quantize ../paged --size 14M",
    "machine": "quantize ../model.gguf --ram-gib 0.014 --reserve-gib 0 --ctx 16",
    "ladder": "quantize ../model.gguf Q3_K_M Q5_K_M Q6_K Q4_1 Q5_1 MXFP4_MOE IQ4_XS",
    "gptq": f"quantize ../model.gguf Q4_K_M {CALIBRATE}",
    "gptq-bpw": f"quantize ../model.gguf --bpw 3.8 {CALIBRATE}",
    "restored": "restore ../reordered",
}
INTO_A_FOLDER = ("restored", "ladder")


def run(tree, folder, line, on_windows=False):
    folder.mkdir(exist_ok=True)
    words = ["-m", "ggufkit", *shlex.split(line)]
    command = wine.python(*words) if on_windows else [sys.executable, *words]
    environment = os.environ | {"PYTHONPATH": "" if on_windows else str(tree)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{tree}: {line}\n{done.stderr}")


def differences(old, new, ignored):
    names = [{path.name for path in side.iterdir()} for side in (old, new)]
    yield from (f"only one side has {name}" for name in sorted(names[0] ^ names[1]))
    for name in sorted(names[0] & names[1]):
        if (old / name).read_bytes() == (new / name).read_bytes():
            continue
        if name.endswith(".json"):  # It holds digests, which an ignored key would change.
            yield from [] if ignored else [name]
            continue
        a, b = read_header(old / name), read_header(new / name)
        keys = {k for k in {*a.metadata, *b.metadata} if a.metadata.get(k) != b.metadata.get(k)}
        tensors = [[(t.name, t.shape, t.type, tensor_bytes(t)) for t in h.tensors] for h in (a, b)]
        if tensors[0] != tensors[1]:
            yield f"the tensors of {name}"
        elif keys - ignored or not keys or list(a.metadata) != list(b.metadata):
            yield f"the keys of {name}: {', '.join(sorted(keys - ignored)) or 'their order'}"


def unpack(commit, tree):
    """Write a commit's tree, with any of its dependencies that this environment lacks."""
    tree.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    needed = tomllib.loads((tree / "pyproject.toml").read_text())["project"]["dependencies"]
    missing = [each for each in needed if not any(distributions(name=Requirement(each).name))]
    if missing:
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tree
        subprocess.run([*pip, *missing], check=True)
    return tree


def prepare(work, commit):
    """Write the other commit's tree and the inputs into `work`, unless they are there."""
    if (work / "counts").exists():
        return work / "tree"
    work.mkdir(exist_ok=True)
    tree = unpack(commit, work / "tree")
    write_inputs(tree, work)
    return tree


def write_inputs(tree, work):
    for path in (CALIBRATION, HELD_OUT):
        shutil.copy(path, work)
    shutil.copy(FIXTURE, work / "model.gguf")
    random = np.random.default_rng(0)
    imatrix_for(FIXTURE, work / "imatrix", random.random, np.arange(8) * 999)
    (work / "engine.toml").write_text('rejected_types = ["IQ4_XS", "IQ4_NL"]\nfused = false\n')
    run(tree, work, "profile model.gguf --corpus held-out.txt --public-corpus -o counts")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--ignore-key", action="append", default=[], metavar="KEY")
    parser.add_argument("--only", default="", metavar="REGEX", help="compare just these cases")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the other commit's side")
    parser.add_argument("--wine", action="store_true")
    arguments, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        work = (arguments.keep or Path(name)).absolute()
        tree, new = prepare(work, arguments.commit), work / f"new-{os.getpid()}"
        for case, line in MATRIX.items():
            line += " -o ." if case in INTO_A_FOLDER else " -o m.gguf"
            if not any((work / case).glob("*.gguf")):
                run(tree, work / case, line)
            if not re.search(arguments.only, case) or (arguments.wine and CALIBRATE in line):
                continue
            run(ROOT, new, line, arguments.wine)
            results.append(list(differences(work / case, new, set(arguments.ignore_key))))
            shutil.rmtree(new)
            print(f"{case}: {'; '.join(results[-1]) or 'the same'}", flush=True)
    sys.exit(f"{sum(map(bool, results))} of {len(results)} differ" if any(results) else 0)


if __name__ == "__main__":
    main()
