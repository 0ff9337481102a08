"""What each rung of a ladder has lost: as `verify` measured it, or else by an estimate."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from ggufkit.container.model import Model, first_shard
from ggufkit.errors import InputError, UsageError, unused
from ggufkit.plan.ranking import likely_loss
from ggufkit.reports.subjects import size_on_disk
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.table.paged import files_of, is_paged, open_table_files
from ggufkit.units import MIB

_MAX_BYTES = 128 * MIB


class Verified(Protocol):
    """What `verify` returns."""

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Pending:
    """A run of `verify`, which is put off until the rest of the request is known to be sound."""

    verify: Callable[..., Verified]
    original: Path
    text: Path | None


Evidence = ModelPath | Verified | Pending | None


class Measures(msgspec.Struct):
    bytes: int | None = None
    mean_kld: float | None = None
    kld_error: float | None = None
    top1_agreement: float | None = None
    perplexity_ratio: float | None = None
    tokens: int = 0
    text: str | None = None
    judge: str = ""


class _Check(msgspec.Struct):
    name: str
    measures: Measures


class Verdict(msgspec.Struct):
    model: str
    passed: bool
    checks: list[_Check]

    def of(self, level: str) -> Measures:
        return next((each.measures for each in self.checks if each.name == level), Measures())


class Results(msgspec.Struct):
    """The part of `verify --json` that a report shows."""

    format: Literal["ggufkit-check"]
    version: Literal[1]
    command: Literal["verify"]
    original: str
    models: list[Verdict]


def evidence_from(
    verified: Path | None, original: Path | None, text: Path | None, verify: Callable[..., Verified]
) -> Evidence:
    """From the command's options."""
    if verified and original:
        raise UsageError("--verified reads what --original would measure", "Give one of them")
    if text and not original:
        raise unused("--text", "--original")
    return Pending(verify, original, text) if original else verified


def files_in(evidence: Evidence) -> list[Path]:
    if isinstance(evidence, Pending):
        return [*files_of(find_model(evidence.original)), *filter(None, [evidence.text])]
    return [Path(evidence)] if isinstance(evidence, str | os.PathLike) else []


def results_of(evidence: Evidence, models: Sequence[Model]) -> Results | None:
    if evidence is None:
        return None
    if isinstance(evidence, Pending):
        original = find_model(evidence.original).path
        if not (outputs := [m.path for m in models if not _same_file(m.path, original)]):
            raise UsageError(f"{original} is the original itself", "Name what was made from it too")
        evidence = evidence.verify(original, outputs, text=evidence.text)
    origin = "the result" if hasattr(evidence, "to_json") else str(evidence)
    try:
        if hasattr(evidence, "to_json"):
            results = msgspec.convert(evidence.to_json(), Results)
        else:
            with open(evidence, "rb") as file:
                results = msgspec.json.decode(file.read(_MAX_BYTES), type=Results)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"{origin} is not what `ggufkit verify --json` prints ({error})",
            "Run that, and save its output",
        ) from None
    _require_current(results, models, origin)
    return results


def _require_current(results: Results, models: Sequence[Model], origin: str) -> None:
    verdicts = [(model, found) for model in models if (found := verdict_on(model, results))]
    if not verdicts:
        raise InputError(
            f"{origin} says nothing of {models[0].path.name}{' or the others' * (len(models) > 1)}",
            "Run `ggufkit verify --json` on these files",
        )
    for model, verdict in verdicts:
        if (then := verdict.of("structure").bytes) != (now := size_on_disk(model)):
            raise InputError(
                f"{origin} is about another {model.path.name}, of {then or 0:,} bytes and not "
                f"{now:,}",
                "Run `ggufkit verify --json` again",
            )


def verdict_on(model: Model, results: Results) -> Verdict | None:
    """By the file's name, since a release moves. Folders only tell apart files of one name."""

    def shared_ending(verdict: Verdict) -> int:
        pairs = zip(
            Path(verdict.model).parts[::-1], model.path.absolute().parts[::-1], strict=False
        )
        return [*(theirs == ours for theirs, ours in pairs), False].index(False)

    return max(filter(shared_ending, results.models), key=shared_ending, default=None)


def _same_file(one: Path, other: Path) -> bool:
    return first_shard(one).samefile(first_shard(other))


def estimated_kld(model: Model) -> float:
    """Against unquantized weights: the figure by which `plan` ranks models."""
    return likely_loss(model, open_table_files(model).paging if is_paged(model) else None)
