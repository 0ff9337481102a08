"""`--calibrate` against Intel's AutoRound, which tunes each block's rounding by gradient descent.

    python -m benchmarks.autoround [same-types] [own-types]

Both calibrate SmolLM2 on the same tokens. AutoRound writes Q4_0, or its own choice of types. Then
ggufkit writes the very same types, and its own choice at that file's size. AutoRound's files and
times are kept, since each takes about ten minutes on one core.
"""

import json
import os
import shutil
import sys

from benchmarks.common import CORES, GGUFKIT, WORK, remove, timed, verdict
from benchmarks.perplexity import divergences, mean_of
from ggufkit.calibrate.sample import sample_of
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.text.corpus import Corpus
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import MIB
from oracles import models, samples

PACKAGES = ("auto-round==0.16.1", "gguf")
# For GGUF its makers recommend no tuning, but tuning halves its KL divergence on this model.
TUNING = {"iters": 100, "batch_size": 2, "enable_alg_ext": True}
SCHEMES = {
    "same-types": {"scheme": "GGUF:Q4_0"},
    # K-quants fit only `ffn_down` here, and `enable_alg_ext` fails for the types that replace them.
    "own-types": {"schemes": ["GGUF:Q4_0", "GGUF:Q5_0", "GGUF:Q8_0"], "bits": 5.3},
}
_SCRIPT = """
import json, sys
from auto_round import AutoRound
settings = json.loads(sys.argv[1])
AutoRound(**settings, device_map="cpu").quantize_and_save(sys.argv[2], format="gguf:q4_0")
"""


def _dataset(source):
    """The settings that give AutoRound ggufkit's sample, which it takes as text."""
    model, path = open_model(source), WORK / "autoround-text.json"
    windows = sample_of(model, Corpus((samples.calibration(),)), None, Job()).windows
    # It drops a text that encodes to fewer tokens than asked for, so each is followed by itself.
    path.write_text(json.dumps([2 * text for text in map(Tokenizer(model).decode, windows)]))
    return {"dataset": str(path), "nsamples": len(windows), "seqlen": windows.shape[1]}


def autoround(case):
    """Return AutoRound's file, and the seconds that it took."""
    path, note = (WORK / f"smollm2-autoround-{case}.{end}" for end in ("gguf", "seconds"))
    if not note.exists():
        python, folder = models.torch_python("auto-round", *PACKAGES), WORK / f"autoround-{case}"
        checkpoint = models.download(models.HUB_NAMES["smollm2"], WORK / "smollm2-checkpoint")
        settings = TUNING | SCHEMES[case] | _dataset(models.gguf("smollm2"))
        environment = os.environ | {"OMP_NUM_THREADS": str(CORES), "HF_HUB_OFFLINE": "1"}
        arguments = json.dumps(settings | {"model": str(checkpoint)}), folder
        took = timed(python, "-c", _SCRIPT, *arguments, env=environment)
        next(folder.rglob("*.gguf")).rename(path)
        shutil.rmtree(folder)
        note.write_text(str(took.seconds))
    return path, float(note.read_text())


def compare(case):
    source, output = models.gguf("smollm2"), WORK / "timed.gguf"
    theirs, seconds = autoround(case)
    size, loss = theirs.stat().st_size, mean_of(divergences(source, theirs))
    print(f"AutoRound, {case}: {size / MIB:.1f} MiB, {loss:.4f}, {seconds:.0f} s", flush=True)
    for goal in (("--types-from", theirs), ("--size", size)):
        text = "--calibrate", samples.calibration()
        took = timed(*GGUFKIT, "quantize", source, *goal, *text, "-o", output, "--force")
        own = mean_of(divergences(source, output))
        verdict(f"  {goal[0]}, {own:.4f}", own / loss, at_most=0.95)
        verdict(f"  {goal[0]}, {took}", took.seconds / seconds, at_most=0.33)
    remove("timed")


if __name__ == "__main__":
    for each in sys.argv[1:] or SCHEMES:
        compare(each)
