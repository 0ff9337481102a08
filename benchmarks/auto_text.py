"""`--calibrate auto` against a calibration on text that matches the text being judged.

    python -m benchmarks.auto_text [smollm2] [granite]
    python -m benchmarks.auto_text tuning

Each kind of text has one or two sources from `oracles.texts.unseen`, which auto does not draw on.
A source's documents go by turns to the matching calibration and to judging. KL divergence is by
llama-perplexity, on 3,060 tokens of each kind. The blend is one calibration on equal parts of all
four matching texts. It shows what is lost by serving four kinds at once, even with the right text.

`tuning` uses other sources and a model that is not reported on, and is the only run by which auto's
make-up may be chosen.

It takes over an hour on two cores. Figures are kept until a commit changes the package.
"""

import json
import sys

import numpy as np
from blake3 import blake3

from benchmarks.common import GGUFKIT, WORK, timed, verdict
from benchmarks.perplexity import WINDOW, divergence
from ggufkit.calibrate.sample import ChunkSample, sample_of
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.text.corpus import AUTO_TEXT, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from oracles import REPOSITORY, models, run, samples
from oracles.texts.readers import turns_of
from oracles.texts.unseen import REPORTED, TUNING

BPW = {"smollm2": 5, "granite": 4, "tuning": 5}
MATCHING_TOKENS, BLEND_TOKENS, WINDOWS = 16384, 32768, 12
SOURCES = {
    "reported-prose": (REPORTED["English", "web"], REPORTED["English", "news"]),
    "reported-code": (REPORTED["C++", "code"], REPORTED["Python", "code"]),
    "reported-chat": (REPORTED["English", "chat"],),
    "reported-Chinese": (REPORTED["Chinese", "news"], REPORTED["Chinese", "chat"]),
    "tuning-prose": (TUNING["English", "encyclopedia"],),
    "tuning-code": (TUNING["Python", "code"],),
    "tuning-chat": (TUNING["English", "chat"],),
    "tuning-Chinese": (TUNING["Chinese", "reviews"], TUNING["Chinese", "chat"]),
}
_DOCUMENTS, _LENGTH = 96, 3000  # the most from each source for each purpose; bytes in each
_KNOWN = WORK / "auto-text.json"


def _records(source):
    """Return a source's chats, or else a stretch from the middle of each of its documents."""
    documents = list(source.documents())
    if turns_of(documents[0]):
        return [{"messages": turns_of(chat)} for chat in documents]
    texts = [document.encode() for document in documents]
    if len(texts) == 1:  # Many articles are in one file, so the stretches are taken far apart.
        texts = [texts[0][at : at + 2 * _LENGTH] for at in range(0, len(texts[0]), 2 * _LENGTH)]
    middles = (text[max(len(text) - _LENGTH, 0) // 2 :][:_LENGTH] for text in texts)
    return [{"text": text.decode(errors="ignore")} for text in middles if len(text) > _LENGTH // 2]


def text_of(kind, purpose):
    """Return the JSON Lines file of a kind of text, for "matching" or for "judging"."""
    path = WORK / f"{kind}-{purpose}.jsonl"
    if not path.exists():
        halves = [_records(source)[purpose == "judging" :: 2] for source in SOURCES[kind]]
        count = min(_DOCUMENTS, *map(len, halves))
        records = [each for half in halves for each in samples.spread(half, count)]
        if purpose == "matching" and kind in ("reported-prose", "reported-code"):
            # Without this word of chat, a chat model's sample would be a quarter auto's chats.
            records.insert(0, {"messages": [{"role": "user", "content": "Hello"}]})
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _windows(model, kind):
    tokenizer, sample = Tokenizer(model), ChunkSample(WINDOWS * WINDOW)
    for batch in read_tokens(Corpus((text_of(kind, "judging"),)), tokenizer):
        sample.add(batch)
    return sample.chunks(tokenizer.prefix)


def figures(source, bpw, text, tokens, kinds):
    """Calibrate on `text`, and return the KL divergence on each of `kinds`."""
    sample = sample_of(open_model(source), Corpus((text,)), tokens, Job())
    code = run("git", "rev-parse", "HEAD:ggufkit", cwd=REPOSITORY)
    key = blake3(f"{code} {source.name} {bpw} {sample.digest} {kinds}".encode()).hexdigest()
    if key not in _known():
        output = WORK / f"auto-text-{key[:8]}.gguf"
        took = timed(*GGUFKIT, "quantize", source, "--bpw", bpw, "--calibrate", text, "--force",
                     "--calibrate-tokens", sample.windows.size, "-o", output)  # fmt: skip
        print(f"{source.name} on {sample.windows.size:,} tokens of {text.name}: {took}", flush=True)
        found = {kind: divergence(source, output, kind, _windows) for kind in kinds}
        _KNOWN.write_text(json.dumps(_known() | {key: found}))
        for path in WORK.glob(f"{output.stem}.*"):
            path.unlink()
    return _known()[key]


def _known():
    return json.loads(_KNOWN.read_text()) if _KNOWN.exists() else {}


def setting(name):
    """Return the model and the kinds of text for one of BPW's names."""
    WORK.mkdir(parents=True, exist_ok=True)
    source = models.base_of("smollm2") if name == "tuning" else models.gguf(name)
    return source, [kind for kind in SOURCES if kind.startswith("tuning") == (name == "tuning")]


def matching(name, kind):
    source, _ = setting(name)
    return figures(source, BPW[name], text_of(kind, "matching"), MATCHING_TOKENS, [kind])[kind]


def blend(name):
    source, kinds = setting(name)
    model, path = open_model(source), WORK / f"{name}-blend.npy"
    texts = (Corpus((text_of(kind, "matching"),)) for kind in kinds)
    parts = [sample_of(model, text, BLEND_TOKENS // len(kinds), Job()).windows for text in texts]
    np.save(path, np.concatenate(parts).ravel())
    return figures(source, BPW[name], path, BLEND_TOKENS, kinds)


def compare(name):
    source, kinds = setting(name)
    blended = blend(name)
    for kind, (mean, error) in figures(source, BPW[name], AUTO_TEXT, None, kinds).items():
        best, its_error = matching(name, kind)
        both = f"auto {mean:.4f} ± {error:.4f}, matching {best:.4f} ± {its_error:.4f}"
        verdict(f"{name}, {kind}: {both}", mean / best, at_most=1.15)
        print(f"  the blend: {blended[kind][0]:.4f}, {blended[kind][0] / best:.2f}x", flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or ("smollm2", "granite"):
        compare(each)
