"""The line that a writing command prints for checking what it wrote."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ggufkit.cli.output import say
from ggufkit.units import as_argument

if TYPE_CHECKING:
    from ggufkit.rewrite.output.plan import Plan


def say_check(plans: Sequence["Plan"]) -> None:
    """The plans have one source, and have been written."""
    source, reason = plans[0].source[0], ""
    words = [as_argument(path) for path in (source, *(plan.main for plan in plans))]
    if lossy := [plan.main for plan in plans if not plan.exact]:
        from ggufkit.check.suggestion import suggest_options

        tokenizer = click.get_current_context().params.get("tokenizer")
        suggestion = suggest_options(source, lossy, tokenizer)
        words, reason = [*words, *suggestion.options], suggestion.reason
    say(f"Check {'it' if len(plans) == 1 else 'them'}:  ggufkit verify {shlex.join(words)}")
    if reason:
        say(f"  {reason}")
