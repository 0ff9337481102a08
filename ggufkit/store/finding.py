"""One thing that is wrong with a file. docs/gates.md lists the ids."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    id: str
    message: str
    severity: str = "error"
