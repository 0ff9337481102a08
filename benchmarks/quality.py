"""What a quantized model lost: weighted RMSE, and KL divergence by the reference runner."""

import itertools
import json

import numpy as np
from blake3 import blake3

from benchmarks.common import WORK, held_out_texts, verdict
from ggufkit.container.tensors import block_of
from ggufkit.quant import codec
from ggufkit.runner.architectures import llama
from ggufkit.runner.layer import Layer, Step
from ggufkit.runner.model import Runner
from ggufkit.text.tokenizer import Tokenizer

WINDOW, UNSCORED, WINDOWS_OF_A_KIND = 512, 64, 6  # 8,064 scored tokens
KNOWN = WORK / "divergences.json"  # by a digest of the weights; it saves the peer's next turn


def windows_of(model):
    """[window, token]: the starts of held-out documents of prose, docs and code."""
    tokenizer, found = Tokenizer(model), []
    for path in held_out_texts().values():
        texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
        long = [text[: 12 * WINDOW] for text in texts if len(text) > 12 * WINDOW]
        for text in long[:: len(long) // WINDOWS_OF_A_KIND][:WINDOWS_OF_A_KIND]:
            found.append([*tokenizer.prefix, *tokenizer.encode(text)][:WINDOW])
    return np.array(found, np.int32)


def rows_of(tensor):
    return np.memmap(tensor.path, np.uint8, "r", tensor.offset, (tensor.rows, tensor.row_bytes))


def weighted_rmse(source, output, imatrix):
    """Over every sixteenth row of each matrix in a block that was quantized."""
    noise = signal = 0.0
    for name, old in source.tensors.items():
        new = output.tensors.get(name)
        if block_of(name) is None or not new or not new.type.quantized:
            continue
        x, y = (codec.decode(t.type, rows_of(t)[::16]) for t in (old, new))
        sums = imatrix.for_tensor(old) if imatrix else np.ones((1, old.width), np.float32)
        weights = sums / np.maximum(sums.mean(axis=1, keepdims=True), 1e-30)
        by_expert = (len(sums), -1, old.width)
        noise += float((np.square(x - y).reshape(by_expert).sum(axis=1) * weights).sum())
        signal += float((np.square(x).reshape(by_expert).sum(axis=1) * weights).sum())
    return (noise / signal) ** 0.5


class Judge:
    """With `first`, only an output's blocks from that one on count, and the rest is the source's.
    That takes a fraction of the time, as the blocks before it run only once."""

    def __init__(self, source, first=0):
        self.source, self.first, self.tokens = Runner(source), first, windows_of(source)
        self.entering = self._blocks(self.source, range(first)) if first else None
        self.expected = list(self._log_probabilities(self.source))

    def _step(self, runner):
        return Step(runner.weights, self.tokens, 0, None, lambda number, experts: None)

    def _blocks(self, runner, numbers, x=None):
        step = self._step(runner)
        if x is None:
            x = llama.begin(Layer(step), runner.weights.embed("token_embd.weight", self.tokens))
        with np.errstate(over="ignore"):  # an exp that overflows gives a sigmoid its limit
            for number in numbers:
                x = llama.block(Layer(step, number), x)
        return x

    def _log_probabilities(self, runner):
        x = self._blocks(runner, range(self.first, runner.layers), self.entering)
        last = self.source if self.first else runner
        for hidden in llama.end(Layer(self._step(last)), x):
            logits = last.logits(hidden[UNSCORED:])
            logits -= logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def divergence(self, model):
        """The mean over tokens, and its standard error."""
        hasher = blake3(self.tokens.tobytes() + bytes([self.first]))
        for name, tensor in sorted(model.tensors.items()):
            if (block_of(name) or 0) >= self.first:
                hasher.update(rows_of(tensor).ravel().data)
        known = json.loads(KNOWN.read_text()) if KNOWN.exists() else {}
        if (key := hasher.hexdigest()) not in known:
            pairs = zip(self.expected, self._log_probabilities(Runner(model)), strict=True)
            each = (np.einsum("tv,tv->t", np.exp(old), old - new) for old, new in pairs)
            kld = np.fromiter(itertools.chain(*each), np.float64)
            known[key] = kld.mean(), kld.std() / len(kld) ** 0.5
            KNOWN.write_text(json.dumps(known))
        return known[key]

    def compare(self, theirs, ours, imatrix):
        errors = [weighted_rmse(self.source.model, each, imatrix) for each in (theirs, ours)]
        verdict(f"  RMSE {errors[0]:.4f} and {errors[1]:.4f}", errors[1] / errors[0], at_most=1.01)
        (peer, peer_error), (own, own_error) = map(self.divergence, (theirs, ours))
        excess = (own - peer) / np.hypot(peer_error, own_error)
        verdict(f"  KLD {peer:.5f} and {own:.5f}", excess, at_most=3, unit=" standard errors")
