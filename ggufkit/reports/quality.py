"""Present the results of `verify`, as a Markdown table for a model card or in the HTML report."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

import msgspec

from ggufkit.check.findings import PRIVATE_TEXT, Report, Verdict
from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.table.model import files_of
from ggufkit.units import MIB, format_size, printable

_MAX_JSON_BYTES = 128 * MIB
_HEADINGS = "File | Size | Bits per weight | KL divergence | Top-1 agreement | Perplexity ratio"
_MARKUP = re.compile(r"[`|<>&\\]")  # Not every renderer keeps these inside a code span.


class Measures(msgspec.Struct):
    """The figures from `verify` that are displayed. One that was skipped or is null is None."""

    bytes: int | None = None
    bits_per_weight: float | None = None
    mean_kld: float | None = None
    kld_error: float | None = None
    top1_agreement: float | None = None
    perplexity_ratio: float | None = None
    tokens: int = 0
    context: int = 0
    text: str | None = None
    judge: str = ""

    def quality_cells(self) -> tuple[str, str, str]:
        return (
            "-" if self.mean_kld is None else f"{self.mean_kld:z.4f} ± {self.kld_error or 0:.4f}",
            "-" if self.top1_agreement is None else f"{self.top1_agreement:.1%}",
            "-" if self.perplexity_ratio is None else f"{self.perplexity_ratio:.4f}",
        )


def model_card(report: Report) -> str:
    """Return a Markdown table of the outputs that `verify` measured, with a note on the method."""
    report = report.shareable()
    table = f"| {_HEADINGS} |\n| --- |{' ---: |' * 5}\n"
    for verdict in report.verdicts:
        figures = _measures_of(verdict)
        name = _escape_name(verdict.model) + ("" if verdict.passed else " (**failed**)")
        size = "- | -"
        if figures.bytes is not None:
            size = f"{format_size(figures.bytes)} | {figures.bits_per_weight:.2f}"
        table += f"| {name} | {size} | {' | '.join(figures.quality_cells())} |\n"
    measured = (each for each in map(_measures_of, report.verdicts) if each.mean_kld is not None)
    if not (run := next(measured, None)):
        return f"{table}\nBehaviour was not measured.\n"
    text = run.text or "ggufkit's short built-in text"
    if run.text not in (None, PRIVATE_TEXT):
        text = _escape_name(text)
    judge = run.judge.replace("the ", "ggufkit's ")
    return (
        f"{table}\nMeasured against {_escape_name(report.original)} by {judge}, on {run.tokens:,} "
        f"scored tokens of {text}, in contexts of {run.context:,}. KL divergence is the mean, "
        "with its standard error.\n"
    )


def _measures_of(verdict: Verdict) -> Measures:
    merged = {name: value for check in verdict.checks for name, value in check.measures.items()}
    return msgspec.convert(merged, Measures)


def _escape_name(path: object) -> str:
    """Escape a file name so that no Markdown renderer treats any of it as markup."""
    name = printable(path)
    if not _MARKUP.search(name):
        return f"`{name}`"
    return re.sub(r"[^\w .-]|_", lambda match: f"&#{ord(match[0])};", name)


class _SavedCheck(msgspec.Struct):
    name: str
    measures: Measures


class SavedVerdict(msgspec.Struct):
    model: str
    passed: bool
    checks: list[_SavedCheck]

    def measures(self, level: str) -> Measures:
        return next((each.measures for each in self.checks if each.name == level), Measures())


class SavedReport(msgspec.Struct):
    """The fields of `verify --json` that the HTML report uses."""

    format: Literal["ggufkit-check"]
    version: Literal[1]
    command: Literal["verify"]
    original: str
    models: list[SavedVerdict]

    def verdict_on(self, model: Model) -> SavedVerdict | None:
        """Find a model's verdict by file name, since the files may have moved. If several names
        match, choose the one whose parent folders match best."""
        parts = model.path.absolute().parts[::-1]

        def common_suffix_length(verdict: SavedVerdict) -> int:
            pairs = zip(Path(verdict.model).parts[::-1], parts, strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        matching = filter(common_suffix_length, self.models)
        return max(matching, key=common_suffix_length, default=None)


def read_report(source: Report | Path, models: Sequence[Model]) -> SavedReport:
    """Load the result of `verify`, or a file of its JSON. Raise an error if it covers none of the
    models, or if a model's size has changed since."""
    origin = "the result" if isinstance(source, Report) else str(source)
    try:
        if isinstance(source, Report):
            saved = msgspec.convert(source.to_json(), SavedReport)
        else:
            with open(source, "rb") as file:
                saved = msgspec.json.decode(file.read(_MAX_JSON_BYTES), type=SavedReport)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = f"{origin} is not what `ggufkit verify --json` prints ({error})"
        raise InputError(cause, "Run that, and save its output") from None
    verdicts = [(model, found) for model in models if (found := saved.verdict_on(model))]
    if not verdicts:
        others = " or the others" if len(models) > 1 else ""
        cause = f"{origin} says nothing of {models[0].path.name}{others}"
        raise InputError(cause, "Run `ggufkit verify --json` on these files")
    for model, verdict in verdicts:
        if (then := verdict.measures("structure").bytes) != (now := size_on_disk(model)):
            sizes = f"{then or 0:,} bytes and not {now:,}"
            cause = f"{origin} is about another {model.path.name}, of {sizes}"
            raise InputError(cause, "Run `ggufkit verify --json` again")
    return saved


def size_on_disk(model: Model) -> int:
    return sum(path.stat().st_size for path in files_of(model))
