"""Greedy text from the reference runner."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.runner.model import Runner
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.text.tokenizer import Tokenizer


def generate(
    model: ModelPath | Model | None,
    prompt: str,
    *,
    tokens: int = 32,
    tokenizer: str | os.PathLike[str] | None = None,
    job: Job = Job(),
) -> Iterator[str]:
    """Yield the greedy continuation of a prompt piece by piece, up to an end-of-text token."""
    model = find_model(model)
    runner = Runner(model, cache_size=job.spare_memory() // 2)
    words = Tokenizer(model, Path(tokenizer) if tokenizer else None)
    pending = [*words.prefix, *words.encode(prompt.encode(errors="replace").decode()).tolist()]
    if not pending:
        raise UsageError("the prompt is empty", "Give some text with -p")
    endings = {model.keys.integer(f"tokenizer.ggml.{name}_token_id", -1) for name in ("eos", "eot")}
    memory: dict[str, Array] = {}
    unprinted: list[int] = []
    runner.context = len(pending) + tokens
    position, batch = 0, runner.tokens_at_once(job)
    with runner.weights.opener:
        for _ in range(tokens):
            while pending:
                step, pending = pending[:batch], pending[batch:]
                hidden = runner.hidden(np.array([step]), start=position, memory=memory)
                position += len(step)
            runner.require_all_used()
            logits = runner.require_finite(runner.logits(hidden[0, -1]))
            if (token := int(logits.argmax())) in endings:
                break
            pending, unprinted = [token], [*unprinted, token]
            if not (text := words.decode(unprinted)).endswith("\ufffd"):  # else half a character
                unprinted = []
                yield text
    yield words.decode(unprinted)
