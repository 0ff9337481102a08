"""The `verify` command that suits some outputs, so that it passes if they are sound."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.check.changes import changes_between
from ggufkit.check.forecast import HIGHEST_MAX_KLD
from ggufkit.check.stored_table import StoredTable
from ggufkit.container.files import closing_files
from ggufkit.container.kinds import kind_of
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE
from ggufkit.errors import InputError, ModelError, UsageError
from ggufkit.runner.model import require_runnable
from ggufkit.store.locate import find_model
from ggufkit.store.manifest import manifest_of
from ggufkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Suggestion:
    options: tuple[str, ...] = ()
    reason: str = ""  # for them, as a sentence


@closing_files()
def suggest_options(source: Path, outputs: Sequence[Path], tokenizer: Path | None) -> Suggestion:
    """`outputs` are lossy. `tokenizer` is the file that was given to write them, if any."""
    original = find_model(source)
    own = ("--tokenizer", str(tokenizer)) if tokenizer else ()
    try:
        require_runnable(original)
        Tokenizer(original, tokenizer).encode("a")
    except (UsageError, ModelError, InputError):
        if kind_of(original) != "model":
            return Suggestion()
        return Suggestion(
            ("--skip", "behaviour"),
            "ggufkit cannot run this model. To have your llama.cpp measure it, give --engine DIR "
            "in place of --skip behaviour.",
        )
    if any(_changed_beyond_types(original, find_model(path)) for path in outputs):
        return Suggestion(
            (*own, "--max-kld", f"{HIGHEST_MAX_KLD:g}"),
            "The default --max-kld allows for rounding, and not for this change. Set it to what "
            "you will accept.",
        )
    return Suggestion(own)


def _changed_beyond_types(original: Model, output: Model) -> bool:
    """Whether a key that llama.cpp computes with was edited, or rows of the table were dropped."""
    changes = changes_between(original, output, manifest_of(output))
    return bool(changes.steered) or (TABLE in changes.types and StoredTable(output).dropped)
