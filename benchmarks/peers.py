"""llama-quantize's mixes, with an imatrix from the text that ggufkit calibrates on.

    python -m benchmarks.peers

Their sizes, times and KL divergences are kept, and `benchmarks.budgets` takes them from there.
"""

import json

from benchmarks.common import CORES, WORK, timed
from benchmarks.encoders import peer
from benchmarks.perplexity import divergences
from ggufkit.container.model import open_model
from ggufkit.text.corpus import BREAK, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp, models, samples

MIXES = {
    "smollm2": ("IQ4_XS", "Q4_K_M"),
    "granite": ("IQ2_M", "IQ3_M", "Q3_K_M", "Q4_K_M", "Q5_K_M"),
    "smollm2-1.7b": ("Q3_K_M",),
    "gpt2": ("Q4_K_M",),
}


def imatrix(name):
    """Its path, and the seconds that it took."""
    path, text, note = (WORK / f"{name}-peer.{end}" for end in ("imatrix.gguf", "txt", "seconds"))
    if not note.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        tokenizer = Tokenizer(open_model(models.gguf(name)))
        batches = read_tokens(Corpus((samples.calibration(),)), tokenizer)
        text.write_text("".join(tokenizer.decode(each[each != BREAK]) for each in batches))
        took = timed(llama_cpp.tool("imatrix"), "-m", models.gguf(name), "-f", text, "-c", 512,
                     "--parse-special", "--no-ppl", "-t", CORES, "-o", path)  # fmt: skip
        note.write_text(str(took.seconds))
    return path, float(note.read_text())


def figures(name, mix):
    path, note = (WORK / f"{name}-peer-{mix}.{end}" for end in ("gguf", "json"))
    if not note.exists():
        took = peer("--imatrix", imatrix(name)[0], models.gguf(name), mix, output=path)
        found = divergences(models.gguf(name), path)
        note.write_text(
            json.dumps({"size": path.stat().st_size, "seconds": took.seconds, "kld": found})
        )
    return json.loads(note.read_text())


if __name__ == "__main__":
    for name, mixes in MIXES.items():
        print(name, "llama-imatrix", imatrix(name)[1], flush=True)
        for mix in mixes:
            print(name, mix, figures(name, mix), flush=True)
