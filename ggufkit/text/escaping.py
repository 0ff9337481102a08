"""Telling a control token that a message merely spells from one that the chat template put there.

A noncharacter is put inside each spelling before the template runs. The tokenizer takes it out
again, and reads what was around it as ordinary text.
"""

import itertools
import re
from collections.abc import Iterable

ESCAPE = "\ufdd0"  # Unicode keeps it for a program's internal use


def escaped(text: str, spellings: re.Pattern[str]) -> str:
    return spellings.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of them, the longest first. Grouping them by their first characters keeps
    a search fast among thousands."""
    groups = itertools.groupby(sorted(tokens, reverse=True), lambda token: token[:3])
    branches = (
        f"{re.escape(start)}(?:{'|'.join(re.escape(token[3:]) for token in group)})"
        for start, group in groups
    )
    return re.compile("|".join(branches) or "(?!)")
