"""Sampling a corpus for the tokens that calibration and expert profiling run the model on."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from blake3 import blake3

from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.experts.shape import experts_of
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.quant.imatrix import CHUNK_TOKENS
from ggufkit.text.corpus import (
    AUTO_TEXT,
    BREAK,
    Corpus,
    as_prompts,
    read_auto_text,
    read_tokens_and_chats,
)
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import as_number, ceil_div

_DEFAULT_TOKENS, _FEW_TOKENS, _MIN_TOKENS = 16384, 2048, 64
_DEFAULT_AUTO_TOKENS = 32768  # more, since they are shared among many kinds of text
# An expert sees only its share of a sample. Up to this many tokens, each doubling takes about 4%
# off its error (benchmarks/expert_tokens.py), so the default grows for a model with many experts.
_TOKENS_PER_EXPERT, _MAX_DEFAULT_TOKENS = 1280, 65536
# Each kind of text in AUTO_TEXT, and its percentage of a sample.
AUTO_SHARES = {
    "prose": 17,
    "guides": 6,
    "code": 20,
    "chat": 18,
    "maths": 6,
    "tools": 5,
    "Chinese": 10,
    "Chinese chat": 8,
    "other languages": 10,
}
_PROBES, _PROBE_LENGTH = 12, 128
_TOKENS_PER_OPENING = 32  # one of `Sample.openings` for this many sampled tokens
_CHAT_TEMPLATE = "tokenizer.chat_template"
log = logging.getLogger(__name__)


class ChunkSample:
    """Keeps at most `limit` tokens, as evenly spaced chunks of a stream of unknown length."""

    def __init__(self, limit: int) -> None:
        self._size = min(CHUNK_TOKENS, limit)
        self._max_chunks, self._stride, self._seen = limit // self._size, 1, 0
        self._kept: list[Tokens] = []
        self._rest = np.empty(0, np.int32)

    def add(self, batch: Tokens) -> None:
        tokens = np.concatenate([self._rest, batch[batch != BREAK]])
        whole, self._rest = np.split(tokens, [len(tokens) // self._size * self._size])
        for chunk in whole.reshape(-1, self._size):
            if self._seen % self._stride == 0:
                self._kept.append(chunk.copy())
            self._seen += 1
            if len(self._kept) > 2 * self._max_chunks:
                self._kept, self._stride = self._kept[::2], 2 * self._stride

    def tap(self, batches: Iterable[Tokens]) -> Iterator[Tokens]:
        """Sample the batches and yield them unchanged, so that the corpus is read only once."""
        for batch in batches:
            self.add(batch)
            yield batch

    def chunks(self, prefix: list[int]) -> Array:
        """Return the sample as [sequence, token]. A text shorter than a chunk is one sequence."""
        kept = np.array(self._kept or [self._rest])
        chunks = as_prompts(_evenly_spaced(kept, self._max_chunks), prefix)
        # Even chunks go first, so that each half spans the corpus and the second can be held out.
        return np.concatenate([chunks[::2], chunks[1::2]])


@dataclass(frozen=True)
class Sample:
    """The token ids that a calibration runs the model on. Each field is [sequence, token]."""

    windows: Array  # the main sample, in chunks of up to CHUNK_TOKENS tokens
    # One-token sequences, which GPTQ runs too. A sequence's first token becomes the attention sink,
    # with activations unlike any later token's, and `windows` has few first tokens.
    openings: Array
    probes: Array  # a few short sequences, which are run repeatedly with noise in the weights

    @property
    def digest(self) -> str:
        return blake3(repr(self.windows.shape).encode() + self.windows.tobytes()).hexdigest()


def sample_of(model: Model, corpus: Corpus, limit: int | None, job: Job) -> Sample:
    """Sample at most `limit` tokens evenly from a corpus, and warn if they are few.

    Beside other files, AUTO_TEXT gets half of the tokens, and any that those files cannot fill. A
    chat model's sample that has no chat is given some from AUTO_TEXT.
    """
    has_auto = AUTO_TEXT in corpus.paths
    if limit is None:
        limit = default_tokens(model, has_auto)
    limit = _in_whole_chunks(int(as_number("--calibrate-tokens", limit, _MIN_TOKENS)))
    tokenizer = Tokenizer(model, corpus.tokenizer_file, job.threads)
    auto_text = functools.cache(lambda kind: read_auto_text(kind, tokenizer, job))
    own = replace(corpus, paths=tuple(path for path in corpus.paths if path != AUTO_TEXT))
    taken, in_chat = ChunkSample(limit), ChunkSample(limit)  # tokens, and whether each is in a chat
    for tokens, chats in read_tokens_and_chats(own, tokenizer, job) if own.paths else ():
        taken.add(tokens)
        in_chat.add(chats[tokens != BREAK].astype(np.int32))
    if has_auto:
        wanted = max(limit - taken.chunks([]).size, limit // 2)
        taken = _mixed(taken, _auto_tokens(auto_text, wanted), limit)
    windows, prefix = taken.chunks(tokenizer.prefix), tokenizer.prefix

    names, advice = ", ".join(map(str, own.paths)), f"Give {_DEFAULT_TOKENS:,} or more"
    if windows.size < _MIN_TOKENS:
        raise InputError(f"{names} has {windows.size} tokens, too few to calibrate on", advice)
    if windows.size < _FEW_TOKENS:
        log.warning("%d tokens say little of a model. %s", windows.size, advice)
    if has_auto and windows.size < limit:
        log.info(f"the text has only {windows.size:,} tokens, so all of them are used")
    has_chat = in_chat.chunks([]).any() or _has_chat_markers(tokenizer, windows[:, len(prefix) :])
    if _CHAT_TEMPLATE in model.keys and not has_chat:
        added = auto_text("chat")[: windows.size // 4]
        if not added.size:
            log.warning(
                f"{model.path} is a chat model, but ggufkit's chats cannot be laid out for it. "
                "Calibrated on no chat, it may fail to end its turns. Check its template with "
                "`ggufkit validate`, or add chats as text or token ids"
            )
        elif not has_auto:
            log.info(f"no chat was among the tokens from {names}, so some of ggufkit's are added")
            windows = _mixed(taken, added, limit).chunks(prefix)

    sample = _with_openings_and_probes(windows, prefix)
    # The probes are copied first. A chat's opening is so sensitive to their noise that they would
    # overstate the loss of the later tokens.
    if _CHAT_TEMPLATE in model.keys:
        _move_chats_to_front(sample.windows, auto_text("chat")[: len(prefix) + 2])
    return sample


def _with_openings_and_probes(windows: Array, prefix: list[int]) -> Sample:
    ids = np.unique(windows[:, len(prefix) :])
    # With a prefix, such as BOS, every sequence starts alike, so `windows` covers that case.
    openings = _evenly_spaced(ids, 0 if prefix else windows.size // _TOKENS_PER_OPENING)
    length = min(_PROBE_LENGTH, windows.shape[1])
    pieces = windows[:, : windows.shape[1] // length * length].reshape(-1, length)
    return Sample(windows, openings[:, None], as_prompts(_evenly_spaced(pieces, _PROBES), prefix))


def _move_chats_to_front(windows: Array, opening: Tokens) -> None:
    """Rotate each window in which a chat begins, so that it begins with that chat's `opening`.

    In use, a template's first tokens always stand at the start of the context, where their
    activations are unlike those at any later position. All of a chat attends to them."""
    for window in windows if len(opening) else ():
        runs = np.lib.stride_tricks.sliding_window_view(window, len(opening))
        window[:] = np.roll(window, -(runs == opening).all(axis=1).argmax())


def default_tokens(model: Model, has_auto: bool) -> int:
    """Return the default size of a sample, which gives the average expert enough, within reason."""
    least = _DEFAULT_AUTO_TOKENS if has_auto else _DEFAULT_TOKENS
    if not (experts := experts_of(model)):
        return least
    fewest_used = min(experts.used[block] for block in experts.routed)
    return max(least, min(_TOKENS_PER_EXPERT * experts.count // fewest_used, _MAX_DEFAULT_TOKENS))


def _auto_tokens(auto_text: Callable[[str], Tokens], count: int) -> Tokens:
    """Take `count` tokens of AUTO_TEXT, by each kind's share. If one runs out, others make up."""
    ranks = [np.arange(len(auto_text(kind))) / share for kind, share in AUTO_SHARES.items()]
    chosen = np.sort(np.argsort(np.concatenate(ranks), kind="stable")[:count])
    return np.concatenate(list(map(auto_text, AUTO_SHARES)))[chosen]


def _mixed(sample: ChunkSample, added: Tokens, limit: int) -> ChunkSample:
    """Add tokens to a sample, and thin out its own chunks as far as `limit` requires."""
    own = sample.chunks([])
    size = _in_whole_chunks(min(limit, own.size + len(added)))
    room = max(size - len(added), min(own.size, size // 2))
    mixed = ChunkSample(size)
    mixed.add(_evenly_spaced(own, ceil_div(room, max(own.shape[1], 1))).ravel()[:room])
    mixed.add(added)
    return mixed


def _in_whole_chunks(tokens: int) -> int:
    return tokens // CHUNK_TOKENS * CHUNK_TOKENS or tokens


def _evenly_spaced(items: Array, most: int) -> Array:
    count = min(most, len(items))
    return items[np.arange(count) * len(items) // max(count, 1)]


def _has_chat_markers(tokenizer: Tokenizer, ids: Array) -> bool:
    """Tell whether `ids` include a control token that delimits chat turns.

    This detects chat in a corpus of token ids, or of text that was already templated. BOS, EOS,
    padding and unknown tokens occur in any text, so they count only if the chat template spells
    them out, as ChatML does where `<|im_end|>` is also the EOS.
    """
    template = tokenizer.model.keys.text(_CHAT_TEMPLATE, "")
    generic = {tokenizer.special(role) for role in ("bos", "eos", "padding", "unknown")}
    marks = {token for token in tokenizer.controls if token not in generic or token in template}
    return any(tokenizer.vocabulary[i] in marks for i in set(ids.flat) - {*tokenizer.prefix})
