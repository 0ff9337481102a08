"""KL divergence by llama-perplexity, for each kind of text in `oracles.samples`.

llama-perplexity would spell out a chat's special tokens. So the file that it compares with, which
holds the tokens and the original's probabilities, is written here, by the reference runner
or, for an architecture that it lacks, by llama.cpp. A model with no chat template gets no chats.
"""

import json
import re
import struct

import numpy as np
from blake3 import blake3

from benchmarks.common import CORES, WORK
from ggufkit.container.model import open_model
from ggufkit.runner.model import RUNNABLE, Runner
from ggufkit.text.chat import ChatTemplate
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp, run, samples

WINDOW, WINDOWS = 512, 8  # of each kind. Half of a window is scored: 8,160 tokens in all
KNOWN = WORK / "perplexities.json"  # by a digest of the file


def windows_of(model, kind, purpose="judging", count=WINDOWS):
    tokenizer = Tokenizer(model)
    if kind == "chat":
        template, bos = (
            ChatTemplate(tokenizer),
            tokenizer.special("bos") if tokenizer.prefix else "",
        )
        texts = [
            template.apply(Conversation(chat), "", Omissions()).decode().removeprefix(bos)
            for chat in samples.chats(purpose, count, turns=6)
        ]
    else:
        texts = samples.texts(kind, purpose, count)
    return np.array([[*tokenizer.prefix, *tokenizer.encode(t)][:WINDOW] for t in texts], np.int32)


def _scored_logits(model, tokens):
    if model.architecture not in RUNNABLE:
        return (llama_cpp.logits(model.path, each)[WINDOW // 2 : -1].copy() for each in tokens)
    runner = Runner(model)
    return (runner.logits(hidden[WINDOW // 2 : -1]) for hidden in runner.hidden(tokens))


def _base(source, kind, windows):
    """Log probabilities as 16-bit steps, over the 16 nats below the greatest."""
    path = WORK / f"{source.stem}.{kind}.logits"
    if not path.exists():
        model = open_model(source)
        tokens, size = windows(model, kind), len(Tokenizer(model).vocabulary)
        with path.with_suffix(".part").open("wb") as out:
            out.write(b"_logits_" + struct.pack("<3i", WINDOW, size, len(tokens)))
            out.write(tokens.tobytes())
            for logits in _scored_logits(model, tokens):
                logits -= logits.max(axis=1, keepdims=True)
                rows = np.zeros((len(logits), 4 + size + size % 2), np.uint16)
                heads = rows[:, :4].view(np.float32)
                heads[:, 0], heads[:, 1] = 16 / 65535, -16 - np.log(np.exp(logits).sum(axis=1))
                rows[:, 4 : 4 + size] = np.rint(np.maximum(logits + 16, 0) * (65535 / 16))
                out.write(rows)
        path.with_suffix(".part").rename(path)
    return path


def divergence(source, path, kind, windows=windows_of):
    """The mean and its standard error, on the tokens that `windows(model, kind)` gives."""
    said = run(llama_cpp.tool("perplexity"), "-m", path, "-c", WINDOW, "-t", CORES,
               "--kl-divergence", "--kl-divergence-base", _base(source, kind, windows))  # fmt: skip
    return [*map(float, re.search(r"Mean\s+KLD:\s*(\S+) ±\s*(\S+)", said).groups())]


def divergences(source, path):
    """By kind: the mean, and its standard error."""
    key = blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest()
    if found := _known().get(key):
        return found
    chats = "tokenizer.chat_template" in open_model(source).keys
    kinds = [kind for kind in samples.KINDS if chats or kind != "chat"]
    found = {kind: divergence(source, path, kind) for kind in kinds}
    KNOWN.write_text(json.dumps(_known() | {key: found}))
    return found


def _known():
    return json.loads(KNOWN.read_text()) if KNOWN.exists() else {}


def mean_of(found):
    return float(np.mean([mean for mean, _ in found.values()]))
