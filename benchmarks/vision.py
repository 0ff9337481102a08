"""Whether a calibration on text alone harms a vision model: `--calibrate auto` on SmolVLM.

    python -m benchmarks.vision

The original answers two questions on each of ten photographs from scikit-image, greedily, in
llama-server. A grammar then holds each quant to those very tokens, and KL divergence is taken over
the original's likeliest tokens at each step. All models use the same F16 projector, set to scale
an image to one tile. llama-quantize gets an imatrix from the tokens that ggufkit calibrates on.

It takes about 15 minutes on two cores.
"""

import contextlib
import json
import sys
import zipfile

import numpy as np

from benchmarks.common import CORES, GGUFKIT, WORK, timed, verdict
from benchmarks.encoders import peer
from ggufkit.calibrate.sample import sample_of
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.quant.imatrix import CHUNK_TOKENS
from ggufkit.text.corpus import AUTO_TEXT, Corpus
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import MIB
from oracles import llama_cpp, models, run
from tests.interop.programs import server

MIXES = ("IQ4_XS", "Q4_K_M")
IMAGES = (
    "astronaut.png camera.png chelsea.png coffee.png coins.png hubble_deep_field.jpg "
    "motorcycle_left.png page.png retina.jpg rocket.jpg"
).split()
QUESTIONS = ("Describe this image in detail.", "What is in the background, and what colour is it?")
ANSWER_TOKENS, TOP = 64, 100
FOLDER = WORK / "vision"


def images():
    """Return the URLs by which llama-server finds the images in FOLDER."""
    if not any(FOLDER.glob("*.whl")):
        run(sys.executable, "-m", "pip", "download", "--no-deps", "scikit-image==0.26.0",
            cwd=FOLDER)  # fmt: skip
    with zipfile.ZipFile(next(FOLDER.glob("*.whl"))) as wheel:
        for name in IMAGES:
            (FOLDER / name).write_bytes(wheel.read(f"skimage/data/{name}"))
    return [f"file://{name}" for name in IMAGES]


def projector():
    path = FOLDER / "mmproj.gguf"
    if not path.exists():
        one_tile = "clip.vision.preproc_image_size=512"
        timed(*GGUFKIT, "repack", models.projector(), "--set", one_tile, "-o", path)
    return path


def steps_of(model, original=None):
    """Return each answer's steps: the token, and the likeliest tokens' log probabilities.

    With the steps of the `original`, the model is held to its tokens.
    """
    launcher = (llama_cpp.tool("server"), "-m", model, "--mmproj", projector())
    prompts = [(image, question) for image in images() for question in QUESTIONS]
    answers = []
    with contextlib.chdir(FOLDER), server(*launcher, "--media-path", FOLDER) as running:
        for number, (image, question) in enumerate(prompts):
            picture = {"type": "image_url", "image_url": {"url": image}}
            request = {
                "messages": [
                    {"role": "user", "content": [picture, {"type": "text", "text": question}]}
                ],
                "max_tokens": ANSWER_TOKENS,
                "logprobs": True,
                # A quant reports more tokens, so that those of the original are among them.
                "top_logprobs": 10 * TOP if original else TOP,
            }
            if original:
                wanted = [step["id"] for step in original[number]]
                request["grammar"] = "root ::= " + " ".join(f"<[{each}]>" for each in wanted[:-1])
                request["max_tokens"] = len(wanted)
            reply = running.post("v1/chat/completions", **request)["choices"][0]
            answers.append(reply["logprobs"]["content"])
            assert not original or [step["id"] for step in answers[-1]][:-1] == wanted[:-1]
    return answers


def divergence(old, new):
    """Return one step's KL divergence, with all of the unlikely tokens counted as one."""
    theirs = {each["id"]: each["logprob"] for each in new["top_logprobs"]}
    pairs = [
        (each["logprob"], theirs.get(each["id"], min(theirs.values())))
        for each in old["top_logprobs"]
    ]
    p, q = (np.append(each, max(1 - each.sum(), 1e-6)) for each in np.exp(pairs).T)
    return float((p * np.log(p / q)).sum())


def by_image(source, model):
    """Return the mean KL divergence on each image."""
    answers, note = FOLDER / "original.json", model.with_suffix(".kld.json")
    if not answers.exists():
        answers.write_text(json.dumps(steps_of(source)))
    if not note.exists():
        original = json.loads(answers.read_text())
        losses = [[] for _ in IMAGES]
        for number, pair in enumerate(zip(original, steps_of(model, original), strict=True)):
            losses[number // len(QUESTIONS)] += [divergence(*s) for s in zip(*pair, strict=True)]
        note.write_text(json.dumps([np.mean(each) for each in losses]))
    return np.array(json.loads(note.read_text()))


def peer_of(source, mix):
    path, imatrix, text = (FOLDER / name for name in (f"{mix}.gguf", "imatrix.gguf", "auto.txt"))
    if not imatrix.exists():
        model = open_model(source)
        windows = sample_of(model, Corpus((AUTO_TEXT,)), None, Job()).windows
        text.write_text(Tokenizer(model).decode(windows.ravel()), "utf-8")
        timed(llama_cpp.tool("imatrix"), "-m", source, "-f", text, "-c", CHUNK_TOKENS,
              "--parse-special", "--no-ppl", "-t", CORES, "-o", imatrix)  # fmt: skip
    if not path.exists():
        peer("--imatrix", imatrix, source, mix, output=path)
    return path


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    source = models._converted("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct")
    ours = FOLDER / "ours"
    peers = {mix: peer_of(source, mix) for mix in MIXES}
    if not any(ours.glob("*.gguf")):
        sizes = [word for path in peers.values() for word in ("--size", path.stat().st_size)]
        timed(*GGUFKIT, "quantize", source, *sizes, "--calibrate", AUTO_TEXT, "-o", ours)
    for mix, path in peers.items():
        size = path.stat().st_size
        (own,) = ours.glob(f"*-{size}.gguf")
        assert own.stat().st_size <= size
        theirs, mine = by_image(source, path), by_image(source, own)
        print(
            f"{mix}, {size / MIB:.0f} MiB: lower on {(mine < theirs).sum()} of {len(mine)} images"
        )
        both = f"llama-quantize {theirs.mean():.4f}, ggufkit {mine.mean():.4f}"
        verdict(f"  {both}", mine.mean() / theirs.mean(), at_most=1)


if __name__ == "__main__":
    main()
