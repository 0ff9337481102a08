"""`Runner` computes a model's forward pass, and `generate` uses it for greedy decoding.

The whole batch goes through one block at a time, so that each weight is dequantized only once.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from blake3 import blake3

from ggufkit.container.model import Model, block_counts
from ggufkit.container.tensors import block_of, is_table_only
from ggufkit.errors import ModelError, UnsupportedError, UsageError
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.llamacpp import architectures
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, State, Step
from ggufkit.runner.weights import Weights
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.text.tokenizer import Tokenizer

# For each architecture that the runner has, this names its module in `runner.architectures`.
RUNNABLE = {name: row.runner for name, row in architectures.ARCHITECTURES.items() if row.runner}
_LIVE_ACTIVATIONS = 12  # A block's peak memory, as a multiple of its widest activation.
# These tensors play no part in running text on a CPU: scales for hardware that quantizes
# activations, and a router's bias for image tokens.
_IGNORED_SUFFIXES = (".input_scale", ".exp_probs_b_vl.bias")
_Part = Callable[[Layer, Floats], Floats]


class Runner:
    """Runs a GGUF model in NumPy.

    For a whole forward pass, call `hidden` and then `logits`. `begin`, `block` and `end` are the
    parts of `hidden`, and `forward` runs them as an `Inference`. `cache_size` is the bytes of
    dequantized weights to keep. `table_from` replaces the model's n-gram table with that of another
    file, like llama.cpp's `--ple`."""

    identity = "runner"

    def __init__(self, model: Model, cache_size: int = 0, table_from: Model | None = None) -> None:
        if is_table_only(model):
            raise UnsupportedError(f"{model.path} is only a table, for llama.cpp's --ple")
        if model.architecture not in RUNNABLE:
            raise UnsupportedError(
                f"the reference runner lacks the architecture {model.architecture}; "
                f"it has {', '.join(RUNNABLE)}"
            )
        if not model.parameters.flag("attention.causal", True):
            raise UnsupportedError("the reference runner lacks attention to later tokens")
        self.model, self.weights = model, Weights(model, cache_size, table_from)
        model.parameters.integer("block_count")  # It raises an error if the key is missing.
        self._blocks, self.layers = block_counts(model)
        self.head = "output" if "output.weight" in model.tensors else "token_embd"
        self.context = 0  # the length that sequences may reach in steps, as llama.cpp's -c

        module = RUNNABLE[model.architecture]
        code = importlib.import_module(f"ggufkit.runner.architectures.{module}")
        self._begin: _Part = getattr(code, "begin", lambda layer, embeddings: embeddings)
        self._block: _Part = code.block
        self._end: _Part = getattr(code, "end", lambda layer, x: layer.norm("output_norm", x))
        self._cap = code.logit_cap(model.parameters) if hasattr(code, "logit_cap") else 0.0

    def hidden(
        self,
        tokens: Array,
        *,
        start: int = 0,
        memory: dict[str, Array] | None = None,
        on_layer: Callable[[int, Floats], object] = lambda number, x: None,
        on_routing: Callable[[int, Array], None] = lambda number, experts: None,
    ) -> Floats:
        """Return the final hidden states for [sequence, token] ids.

        To continue the sequences in a later call, pass the same `memory` dict, which holds the KV
        cache, and the position of the first new token as `start`."""
        tokens = np.asarray(tokens, np.int32)
        step = Step(self.weights, tokens, start, memory, on_routing, context=self.context)
        x = self.begin(step)
        for number in range(self.layers):
            x = self.block(step, number, x)
            on_layer(number, x)
        return self.end(step, x)

    def begin(self, step: Step) -> Floats:
        with self.checked():
            return self._begin(Layer(step), step.weights.embed("token_embd.weight", step.tokens))

    def block(self, step: Step, number: int, x: Floats) -> Floats:
        with self.checked():
            return self._block(Layer(step, number), x)

    def end(self, step: Step, x: Floats) -> Floats:
        with self.checked():
            return self._end(Layer(step), x)

    def forward(self, stage: int, step: Step, state: State) -> State:
        """Run one stage, from the state that the one before it returned."""
        step.passed.update(state)
        x = step.passed.pop("x") if stage else self.begin(step)
        x = self.block(step, stage, x) if stage < self.layers else self.end(step, x)
        if stage == self.layers:
            step.on_input(f"{self.head}.weight", x, None)
        return {"x": x, **step.passed}

    def stage_of(self, name: str) -> int:
        block = block_of(name)
        return self.layers if block is None else block

    def logits(self, hidden: Floats, weights: Weights | None = None) -> Floats:
        """Multiply final hidden states by the output matrix, taken from `weights` if given."""
        with self.checked():
            logits = (weights or self.weights).linear(self.head, hidden)
            # The soft cap works in place, as logits are large. It skips Inf, which tanh would hide.
            if self._cap:
                logits /= self._cap
                np.tanh(logits, out=logits, where=np.isfinite(logits))
                logits *= self._cap
            return logits

    @functools.cached_property
    def head_digest(self) -> bytes:
        """Return a digest of everything that `logits` reads from the model."""
        head = self.weights.tensor(f"{self.head}.weight")
        basis = self.weights.rotation.basis(head.name, head.width)
        hasher = blake3(repr((self._cap, basis)).encode())
        for name, tensor in sorted(self.weights.tensors.items()):
            if name.startswith(f"{self.head}."):
                hasher.update(repr((name, tensor.type, tensor.shape)).encode())
                for chunk in self.weights.opener(tensor.path).chunks(tensor.offset, tensor.nbytes):
                    hasher.update(chunk)
        return hasher.digest()

    def require_all_used(self, block: int | None = None) -> None:
        """Raise `UnsupportedError` if the model, or one `block`, has a tensor that was never read.

        Call it after a forward pass. llama.cpp may use such a tensor, and so give other logits."""
        for name in self.weights.tensors:
            if name in self.weights.used or name.startswith(f"{self.head}."):
                continue
            number = block_of(name)
            mtp = number is not None and self.layers <= number < self._blocks
            if block in (None, number) and not mtp and not name.endswith(_IGNORED_SUFFIXES):
                raise UnsupportedError(f"the reference runner does not know what {name} is for")

    def tokens_at_once(self, job: Job, held: int = 0) -> int:
        """Return the batch size in tokens that fits the job's memory, less `held` bytes in use."""
        return max(job.spare_memory(held) // 2 // self.memory_per_token, 1)

    @property
    def memory_per_token(self) -> int:
        return 4 * self.weights.widest_activation * _LIVE_ACTIVATIONS

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Turn NumPy's shape errors into `ModelError`, and silence floating-point warnings."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (ValueError, IndexError, ZeroDivisionError) as error:
            cause = f"the tensors of {self.model.path} do not fit its keys or each other ({error})"
            raise ModelError("model.shapes", cause, "Convert or download it again") from error


def require_runnable(model: Model) -> None:
    """Raise an error if the runner does not support the model, without reading any matrix."""
    runner = Runner(model)
    runner.weights = runner.weights.skipping()
    with runner.weights.opener:
        runner.logits(runner.hidden(np.zeros((1, 8), np.int32)))
    runner.require_all_used()


def state_size(model: Model, tokens: int) -> int:
    """Return the bytes of one sequence's KV cache and recurrent states, found by a dry run."""
    runner = Runner(model)
    runner.weights = runner.weights.skipping()
    memory: dict[str, Array] = {}
    runner.hidden(np.zeros((1, tokens), np.int32), memory=memory)
    return sum((each if each.base is None else each.base).nbytes for each in memory.values())


def end_tokens(model: Model) -> set[int]:
    """Return the ids of the tokens that end a text or a turn."""
    return {model.keys.integer(f"tokenizer.ggml.{name}_token_id", -1) for name in ("eos", "eot")}


def generate(
    model: AnyPath | Model | None,
    prompt: str,
    *,
    tokens: int = 32,
    tokenizer: AnyPath | None = None,
    job: Job = Job(),
) -> Iterator[str]:
    """Yield the greedy continuation of a prompt piece by piece, up to an end-of-text token."""
    model = find_model(model)
    runner = Runner(model, cache_size=job.spare_memory() // 2)
    vocabulary = Tokenizer(model, Path(tokenizer) if tokenizer else None)
    prompt = prompt.encode(errors="replace").decode()  # A shell can pass lone surrogates.
    pending = [*vocabulary.prefix, *vocabulary.encode(prompt).tolist()]
    if not pending:
        raise UsageError("the prompt is empty", "Give some text with -p")
    endings = end_tokens(model)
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
            logits = runner.weights.require_finite(runner.logits(hidden[0, -1]))
            if (token := int(logits.argmax())) in endings:
                break
            pending, unprinted = [token], [*unprinted, token]
            text = vocabulary.decode(unprinted)
            if not text.endswith("\ufffd"):  # A token can end in the middle of a character.
                unprinted = []
                yield text
    yield vocabulary.decode(unprinted)
