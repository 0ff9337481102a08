"""Present the results of `verify`, as a table and chart for a model card or in the HTML report."""

import math
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

import msgspec

from ggufkit.check.findings import PRIVATE_TEXT, Report, Verdict
from ggufkit.container.model import Model, open_model
from ggufkit.errors import InputError
from ggufkit.reports.card import escape_name, whole_card
from ggufkit.table.model import files_of
from ggufkit.units import MIB, format_size

_MAX_JSON_BYTES = 128 * MIB
_KLD_HEADINGS = "KL divergence", "Top-1 agreement", "Perplexity ratio"
_COSINE_HEADINGS = "Mean cosine similarity", "Worst cosine similarity"
_LONGEST_BAR = 40  # characters


class Measures(msgspec.Struct):
    """The figures from `verify` that are displayed. One that was skipped or is null is None."""

    bytes: int | None = None
    bits_per_weight: float | None = None
    mean_kld: float | None = None
    kld_error: float | None = None
    top1_agreement: float | None = None
    perplexity_ratio: float | None = None
    greedy_exact: float | None = None
    greedy_prefix: float = 0
    greedy_prompts: int = 0
    greedy_chat: bool = False
    mean_cosine: float | None = None
    worst_cosine: float | None = None
    passages: int = 0
    tokens: int = 0
    context: int = 0
    text: str | None = None
    judge: str = ""

    @property
    def loss(self) -> float | None:
        return self.mean_kld if self.mean_cosine is None else 1 - self.mean_cosine

    def cosine_cells(self) -> tuple[str, ...]:
        cosines = self.mean_cosine, self.worst_cosine
        return tuple("-" if each is None else f"{each:.5f}" for each in cosines)

    def greedy_cell(self) -> str:
        exact = self.greedy_exact
        return "-" if exact is None else f"{exact:.0%} / {self.greedy_prefix:.0%}"

    def quality_cells(self) -> tuple[str, str, str]:
        return (
            "-" if self.mean_kld is None else f"{self.mean_kld:z.4f} ± {self.kld_error or 0:.4f}",
            "-" if self.top1_agreement is None else f"{self.top1_agreement:.1%}",
            "-" if self.perplexity_ratio is None else f"{self.perplexity_ratio:.4f}",
        )


def model_card(report: Report, *, whole: bool = False) -> str:
    """Return a Markdown table of the outputs that `verify` measured, with a note on the method.

    With `whole`, return a README.md for Hugging Face. That reads the headers and manifests of the
    original and of the outputs that passed, which must still be in place."""
    shared = report.shareable()
    table = _table(shared)
    if not whole:
        return table
    pairs = zip(shared.verdicts, report.verdicts, strict=True)
    outputs = {named.model: open_model(Path(each.model)) for named, each in pairs if each.passed}
    return whole_card(open_model(Path(report.original or "")), outputs, table + _chart(shared))


def _table(report: Report) -> str:
    measures = list(map(_measures_of, report.verdicts))
    run = next((each for each in measures if each.loss is not None), Measures())
    greedy = next((each for each in measures if each.greedy_prompts), None)
    headings = ["Size", "Bits per weight", *(_COSINE_HEADINGS if run.passages else _KLD_HEADINGS)]
    headings += ["Greedy agreement"] if greedy else []
    table = f"| File | {' | '.join(headings)} |\n| --- |{' ---: |' * len(headings)}\n"
    for verdict, figures in zip(report.verdicts, measures, strict=True):
        name = escape_name(verdict.model) + ("" if verdict.passed else " (**failed**)")
        cells = ["-", "-"]
        if figures.bytes is not None:
            cells = [format_size(figures.bytes), f"{figures.bits_per_weight:.2f}"]
        cells += figures.cosine_cells() if run.passages else figures.quality_cells()
        cells += [figures.greedy_cell()] if greedy else []
        table += f"| {name} | {' | '.join(cells)} |\n"
    if run.loss is None:
        return f"{table}\nBehaviour was not measured.\n"
    text = run.text or "ggufkit's short built-in text"
    if run.text not in (None, PRIVATE_TEXT):
        text = escape_name(text)
    judge = run.judge.replace("the ", "ggufkit's ")
    method = (
        f"{run.tokens:,} scored tokens of {text}, in contexts of {run.context:,}. KL divergence is "
        "the mean, with its standard error."
    )
    if run.passages:
        method = f"the embeddings of {run.passages:,} passages of {text}."
    if greedy:
        prompts = "short questions" if greedy.greedy_chat else "excerpts of that text"
        method += (
            f" Greedy agreement compares answers of up to 32 tokens to {greedy.greedy_prompts} "
            f"{prompts}: the share that are the same as the original's, and the mean share of an "
            "answer before its first difference."
        )
    return f"{table}\nMeasured against {escape_name(report.original)} by {judge}, on {method}\n"


def _chart(report: Report) -> str:
    """Draw the loss of each output that passed as a bar of text, in order of size."""
    rows, title = [], "KL divergence"
    for verdict in report.verdicts:
        figures = _measures_of(verdict)
        if verdict.passed and figures.loss is not None and math.isfinite(figures.loss):
            name = re.sub(r"[^\w ./+-]", "?", verdict.model)
            rows.append((figures.bytes or 0, name, max(figures.loss, 0)))
            title = "1 - mean cosine similarity" if figures.passages else title
    if not (worst := max((loss for *_, loss in rows), default=0)):
        return ""
    width, lines = max(len(name) for _, name, _ in rows), ""
    for size, name, loss in sorted(rows):
        bar = "█" * round(_LONGEST_BAR * loss / worst) or "▏"
        lines += f"{name:<{width}}  {format_size(size):>10}  {bar} {loss:.4f}\n"
    return f"\n{title} against size, where a shorter bar is better:\n\n```text\n{lines}```\n"


def _measures_of(verdict: Verdict) -> Measures:
    merged = {name: value for check in verdict.checks for name, value in check.measures.items()}
    return msgspec.convert(merged, Measures)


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
