"""A report of `verify` as the table of a model card."""

import re
from typing import Any

from ggufkit.check.findings import PRIVATE_TEXT, Report, Verdict
from ggufkit.units import format_size, printable

_HEADS = "File", "Size", "Bits per weight", "KL divergence", "Top-1 agreement", "Perplexity ratio"
_ABSENT = "-"
_MARKUP = re.compile(r"[`|<>&\\]")  # Not every renderer keeps these inside a code span.


def model_card(report: Report) -> str:
    """Markdown: a row for each output of `verify`, and then how they were measured."""
    report = report.shareable()
    rows = [_HEADS, ("---", *["---:"] * (len(_HEADS) - 1)), *map(_row, report.verdicts)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    run = next((m for m in map(_measures, report.verdicts) if "mean_kld" in m), None)
    if not run:
        return f"{table}\nBehaviour was not measured.\n"
    text = run["text"] or "ggufkit's short built-in text"
    if run["text"] not in (None, PRIVATE_TEXT):
        text = _name(text)
    judge = run["judge"].replace("the ", "ggufkit's ")
    return (
        f"{table}\nMeasured against {_name(report.original)} by {judge}, on {run['tokens']:,} "
        f"scored tokens of {text}, in contexts of {run['context']:,}. KL divergence is the mean, "
        "with its standard error.\n"
    )


def _row(verdict: Verdict) -> tuple[str, ...]:
    m = _measures(verdict)
    size = (format_size(m["bytes"]), f"{m['bits_per_weight']:.2f}") if "bytes" in m else ()
    quality: tuple[str, ...] = ()
    if "mean_kld" in m:
        kld = f"{m['mean_kld']:z.4f} ± {m['kld_error']:.4f}"
        quality = kld, f"{m['top1_agreement']:.1%}", f"{m['perplexity_ratio']:.4f}"
    name = _name(verdict.model) + " (**failed**)" * (not verdict.passed)
    return name, *(size or [_ABSENT] * 2), *(quality or [_ABSENT] * 3)


def _measures(verdict: Verdict) -> dict[str, Any]:
    return {name: value for check in verdict.checks for name, value in check.measures.items()}


def _name(path: object) -> str:
    """Spell a file's name so that no Markdown renderer takes any of it for markup."""
    name = printable(path)
    if not _MARKUP.search(name):
        return f"`{name}`"
    return re.sub(r"[^\w .-]|_", lambda match: f"&#{ord(match[0])};", name)
