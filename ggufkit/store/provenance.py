"""What a model's own keys say was done to it."""

from collections.abc import Iterable

from ggufkit.container.model import Outline

REQUANTIZED_KEY = "ggufkit.requantized"  # NAME=TYPE for every lossy change so far, oldest first
FEEDBACK_KEY = "ggufkit.feedback"  # the name of each tensor every time that it got feedback
IMATRIX_KEY = "quantize.imatrix.file"  # as llama-quantize sets it
# Beside those under the architecture's name, the keys that llama.cpp computes with.
_STEERING = ("general.architecture", "adapter.", "xielu.", "prism.", "lilicorr.")


def requantized(model: Outline, skip: int = 0) -> dict[str, list[str]]:
    """By unfused name, the types that ggufkit gave each tensor in turn, after `skip` entries."""
    steps: dict[str, list[str]] = {}
    for entry in model.keys.texts(REQUANTIZED_KEY, [])[skip:]:
        name, _, type_name = entry.rpartition("=")
        steps.setdefault(name, []).append(type_name)
    return steps


def steering_keys(before: Outline, after: Outline, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that differ, and that an engine builds its graph from. With other values
    there, the same tensors may give other logits."""
    own = (*_STEERING, f"{before.architecture}.", f"{after.architecture}.")
    return [
        k for k in keys if k.startswith(own) and before.metadata.get(k) != after.metadata.get(k)
    ]
