"""Arguments as a caller of the API may give them: whatever the command line takes."""

import contextlib
import math
import os
from typing import Any

from ggufkit.errors import UsageError
from ggufkit.units import parse_size


def several(items: Any) -> tuple[Any, ...]:
    """A repeatable option, given once or more. Text is one item, and not a row of letters."""
    return (items,) if isinstance(items, str | os.PathLike | int | float) else tuple(items or ())


def size_of(size: int | str) -> int:
    return parse_size(size) if isinstance(size, str) else size


def number_of(name: str, value: float | str, least: int) -> float:
    with contextlib.suppress(ValueError):
        number = float(value) if isinstance(value, str) else value
        if least <= number < math.inf:
            return int(value) if isinstance(value, str) and value.isdigit() else number
    raise UsageError(f"{name} is {value!r}, and must be a number of at least {least}")


def amounts(name: str, value: Any) -> tuple[float, ...]:
    """One number or several, which text separates by commas."""
    items = value.split(",") if isinstance(value, str) else several(value)
    return tuple(number_of(name, item, least=0) for item in items)


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, and must be one of {', '.join(choices)}")
