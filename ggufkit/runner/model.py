"""Running a model: layer by layer over the whole batch, so that each weight is decoded once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from blake3 import blake3

from ggufkit.container.model import Model, block_counts
from ggufkit.container.tensors import block_of, expert_layer, is_table_only
from ggufkit.errors import ModelError, UnsupportedError
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.architectures import (
    deepseek2,
    deepseek41,
    gemma3,
    glm4moe,
    gpt_oss,
    llama,
    phi3,
    qwen3next,
    qwen4exp,
)
from ggufkit.runner.layer import Layer, Step
from ggufkit.runner.weights import Weights

_LIVE_ACTIVATIONS = 12  # arrays as wide as the widest, that a block holds at its peak
# Scales for hardware that quantizes activations too, and a router's bias for the tokens of images.
_FOR_OTHER_USES = (".input_scale", ".exp_probs_b_vl.bias")


class Architecture(Protocol):
    def begin(self, layer: Layer, embeddings: Floats) -> Floats: ...
    def block(self, layer: Layer, x: Floats, /) -> Floats: ...
    def end(self, layer: Layer, x: Floats, /) -> Floats: ...


ARCHITECTURES: dict[str, Architecture] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3moe", "granitemoe"), llama),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), qwen3next),
    "qwen4exp": qwen4exp,
    "deepseek2": deepseek2,
    "deepseek41": deepseek41,
    "glm4moe": glm4moe,
    "gpt-oss": gpt_oss,
    "gemma3": gemma3,
    "phi3": phi3,
}


class Runner:
    """`table_from` is a table-only file that replaces the model's table, as `--ple` does."""

    def __init__(self, model: Model, cache_size: int = 0, table_from: Model | None = None) -> None:
        if is_table_only(model):
            raise UnsupportedError(f"{model.path} is only a table, for llama.cpp's --ple")
        if model.architecture not in ARCHITECTURES:
            raise UnsupportedError(
                f"the reference runner lacks the architecture {model.architecture}; "
                f"it has {', '.join(ARCHITECTURES)}"
            )
        if any(key.startswith("prism.hadamard.") for key in model.metadata):
            raise UnsupportedError("the reference runner lacks Hadamard-rotated weights")
        if not model.parameters.flag("attention.causal", True):
            raise UnsupportedError("the reference runner lacks attention to later tokens")
        self.model, self._architecture = model, ARCHITECTURES[model.architecture]
        self.weights = Weights(model, cache_size, table_from)
        model.parameters.integer("block_count")
        self._blocks, self.layers = block_counts(model)
        self.head = "output" if "output.weight" in model.tensors else "token_embd"
        self._cap = gemma3.logit_cap(model.parameters) if self._architecture is gemma3 else 0.0
        self.context = 0  # the length that sequences may reach in steps, as llama.cpp's -c

    def hidden(
        self,
        tokens: Array,
        *,
        start: int = 0,
        memory: dict[str, Array] | None = None,
        on_layer: Callable[[int, Floats], object] = lambda number, x: None,
        on_routing: Callable[[int, Array], None] = lambda number, experts: None,
    ) -> Floats:
        """[sequence, token] ids to what the output matrix multiplies. To continue sequences, pass
        the same `memory` again, and the position to `start` at."""
        tokens = np.asarray(tokens, np.int32)
        step = Step(self.weights, tokens, start, memory, on_routing, context=self.context)
        x = self.begin(step)
        for number in range(self.layers):
            x = self.block(step, number, x)
            on_layer(number, x)
        return self.end(step, x)

    def begin(self, step: Step) -> Floats:
        with self.checked():
            embeddings = step.weights.embed("token_embd.weight", step.tokens)
            return self._architecture.begin(Layer(step), embeddings)

    def block(self, step: Step, number: int, x: Floats) -> Floats:
        with self.checked():
            return self._architecture.block(Layer(step, number), x)

    def end(self, step: Step, x: Floats) -> Floats:
        with self.checked():
            return self._architecture.end(Layer(step), x)

    def logits(self, hidden: Floats) -> Floats:
        return self.logits_by(self.weights, hidden)

    def logits_by(self, weights: Weights, hidden: Floats) -> Floats:
        """With an altered copy of the model's weights."""
        with self.checked():
            logits = weights.linear(self.head, hidden)
            if self._cap:  # in place, as they are large. An overflow must not pass for the cap
                logits /= self._cap
                np.tanh(logits, out=logits, where=np.isfinite(logits))
                logits *= self._cap
            return logits

    @functools.cached_property
    def head_digest(self) -> bytes:
        """Of everything that `logits` reads."""
        hasher = blake3(repr(self._cap).encode())
        for name, tensor in sorted(self.weights.tensors.items()):
            if name.startswith(f"{self.head}."):
                hasher.update(repr((name, tensor.type, tensor.shape)).encode())
                for chunk in self.weights.opener(tensor.path).chunks(tensor.offset, tensor.nbytes):
                    hasher.update(chunk)
        return hasher.digest()

    def unused(self) -> list[str]:
        """After a run, the tensors that played no part, MTP blocks aside."""

        def skipped(name: str) -> bool:
            block = block_of(name)
            mtp = block is not None and self.layers <= block < self._blocks
            return mtp or name.startswith(f"{self.head}.") or name.endswith(_FOR_OTHER_USES)

        return [n for n in self.weights.tensors if n not in self.weights.used and not skipped(n)]

    def require_all_used(self, block: int | None = None) -> None:
        """Of the whole model, or of one block that has been run."""
        if unused := [name for name in self.unused() if block in (None, block_of(name))]:
            raise UnsupportedError(f"the reference runner does not know what {unused[0]} is for")

    def require_finite(self, values: Floats) -> Floats:
        if not np.isfinite(values).all():
            cause = f"{self.model.path} computes NaN or Inf"
            raise ModelError("tensor.not-finite", cause, "Find the cause with `ggufkit validate`")
        return values

    def tokens_at_once(self, job: Job, held: int = 0) -> int:
        """How many tokens a batch may have within the memory limit."""
        return max(job.spare_memory(held) // 2 // self.memory_per_token, 1)

    @property
    def memory_per_token(self) -> int:
        widths = (
            max(tensor.shape[:2] if expert_layer(name) is not None else (tensor.width, tensor.rows))
            for name, tensor in self.weights.tensors.items()
            if block_of(name) is not None and tensor.shape
        )  # a token meets one expert's slab at a time, but all the heads' at once
        return 4 * max(widths, default=1) * _LIVE_ACTIVATIONS

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # NaN in a damaged model should reach the logits
                yield
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise ModelError(
                "model.shapes",
                f"the tensors of {self.model.path} do not fit its keys or each other ({error})",
                "Convert or download it again",
            ) from error


# Finding out whether the runner can run a model, without reading its matrices.


class UnreadWeights(Weights):
    """Every product is zeros of the right shape."""

    def linear(self, name: str, x: Floats, expert: int | None = None, outputs: int = 0) -> Floats:
        tensor = self.tensor(f"{name}.weight")
        self.used |= {f"{name}.scale", f"{name}.bias"}
        outputs = outputs or (tensor.rows if expert is None else tensor.shape[1])
        return np.zeros((*x.shape[:-1], outputs), np.float32)


def require_runnable(model: Model) -> None:
    """Raises what a real run would, for an architecture, key or tensor that the runner lacks."""
    runner = Runner(model)
    runner.weights = UnreadWeights(model, opener=runner.weights.opener)
    runner.logits(runner.hidden(np.zeros((1, 8), np.int32)))
    runner.require_all_used()
