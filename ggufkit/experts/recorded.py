"""The choices of experts in a recording, as a trace."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.experts.shape import Experts, require_experts
from ggufkit.experts.usage import Pairs, Usage

Choice = tuple[int, NDArray[np.uint16]]  # a block, and its picks in one step: [token, pick]
_NO_EXPERT, _BATCH, _NAME_BYTES = 0xFFFF, 1 << 18, 32


class RecordedModel(NamedTuple):
    """What a recording says of its model. Every quant of a model has the same."""

    architecture: bytes
    blocks: int
    experts: int
    vocabulary: int


def recorded_usage(
    recorded: RecordedModel, choices: Iterator[Choice], model: Model, origin: str
) -> Usage | None:
    """None if the recording holds no choices."""
    if not (first := next(choices, None)):
        return None
    experts = require_experts(model)
    name = model.architecture.encode(errors="replace")[:_NAME_BYTES]
    words = len(model.keys.texts("tokenizer.ggml.tokens", []))
    if recorded != (name, experts.blocks, experts.count, words):
        raise InputError(
            f"{origin} was recorded with another model: its experts or tokenizer differ from "
            f"those of {model.path}",
            "Record this one with `ggufkit exec --record`",
        )
    from ggufkit.experts.hit_rates import from_trace  # brings in numba

    return from_trace(_trace(itertools.chain([first], choices), experts, origin), experts, origin)


def _steps(choices: Iterable[Choice]) -> Iterator[list[Choice]]:
    """Runs of rising blocks with as many tokens. A prompt's last block may see fewer."""
    step: list[Choice] = []
    for block, picks in choices:
        if step and (block <= step[-1][0] or len(picks) != len(step[-1][1])):
            yield step
            step = []
        step.append((block, picks))
    yield step


def _trace(choices: Iterable[Choice], experts: Experts, origin: str) -> Iterator[Pairs]:
    """Token by token, as in generating. In a prompt's own order, a cache would seem far better."""
    waiting, size, blocks = [np.empty(0, np.int64)], 0, list(experts.tensors)
    for step in _steps(choices):
        picks = np.concatenate([each for _, each in step], axis=1)
        block = np.repeat([block for block, _ in step], [each.shape[1] for _, each in step])
        made = picks != _NO_EXPERT
        if (picks[made] >= experts.count).any() or not np.isin(block, blocks).all():
            raise InputError(f"{origin} is damaged", "Copy or record it again")
        waiting.append((block * experts.count + picks)[made & (block < experts.layers)])
        if (size := size + len(waiting[-1])) >= _BATCH:
            yield np.concatenate(waiting)
            waiting, size = waiting[:1], 0
    yield np.concatenate(waiting)
