"""The tokens that a calibration runs."""

import logging
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.runner.routing import ChunkSample
from ggufkit.text.corpus import BREAK, Corpus, as_prompts, read_tokens_and_chats
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import number_of

TOKENS = 16384
LEAST_TOKENS, _FEW_TOKENS = 64, 2048
_PROBES, _PROBE_LENGTH = 12, 128
_TOKENS_PER_OPENING = 32
_CHAT_TEMPLATE = "tokenizer.chat_template"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """All are [sequence, token]."""

    windows: Array
    # A model builds its attention sink on the first token, by paths that no later token takes, and
    # the windows have few first tokens. These sequences are one token long.
    openings: Array
    probes: Array  # short windows, which are run again for each kind of noise

    @property
    def digest(self) -> str:
        return blake3(repr(self.windows.shape).encode() + self.windows.tobytes()).hexdigest()


def sample_of(model: Model, corpus: Corpus, limit: int, job: Job) -> Sample:
    """At most `limit` tokens, from evenly spaced places."""
    limit = int(number_of("--calibrate-tokens", limit, LEAST_TOKENS))
    tokenizer, taken = Tokenizer(model, corpus.tokenizer_file, job.threads), ChunkSample(limit)
    flags = ChunkSample(limit)  # from the same places: whether each token is part of a chat
    for tokens, chats in read_tokens_and_chats(corpus, tokenizer, job):
        taken.add(tokens)
        flags.add(chats[tokens != BREAK].astype(np.int32))
    windows, prefix = taken.chunks(tokenizer.prefix), tokenizer.prefix
    names = ", ".join(map(str, corpus.paths))
    if windows.size < LEAST_TOKENS:
        raise InputError(
            f"{names} has {windows.size} tokens, too few to calibrate on",
            f"Give {TOKENS:,} or more",
        )
    if windows.size < _FEW_TOKENS:
        log.warning("%d tokens say little of a model. Give %s or more", windows.size, f"{TOKENS:,}")
    seen = np.unique(windows[:, len(prefix) :])
    if _CHAT_TEMPLATE in model.keys and not (flags.chunks([]).any() or _has_turns(tokenizer, seen)):
        log.warning(
            "%s is a chat model, and no chat was among the tokens taken from %s. It may then fail "
            'to end its turns. Add conversations, as JSON records with "messages"',
            *(model.path, names),
        )
    count = 0 if prefix else windows.size // _TOKENS_PER_OPENING
    length = min(_PROBE_LENGTH, windows.shape[1])
    pieces = windows[:, : windows.shape[1] // length * length].reshape(-1, length)
    probes = as_prompts(_spread(pieces, _PROBES), prefix)
    return Sample(windows, _spread(seen, count)[:, None], probes)


def _spread(items: Array, most: int) -> Array:
    count = min(most, len(items))
    return items[np.arange(count) * len(items) // max(count, 1)]


def _has_turns(tokenizer: Tokenizer, seen: Array) -> bool:
    """Whether token ids, or text that was laid out beforehand, hold the marks of a chat's turns.

    The tokens that stand between any two documents are no such marks, unless the template spells
    them out, as ChatML's does where `<|im_end|>` is also the EOS.
    """
    template = tokenizer.model.keys.text(_CHAT_TEMPLATE, "")
    between = {tokenizer.special(role) for role in ("bos", "eos", "padding", "unknown")}
    marks = {token for token in tokenizer.controls if token not in between or token in template}
    return any(tokenizer.vocabulary[i] in marks for i in set(seen.tolist()) - {*tokenizer.prefix})
