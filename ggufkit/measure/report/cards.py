"""What a page is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Step:
    """Something to do, and the shell's lines that do it."""

    words: str
    commands: list[str] = field(default_factory=list)
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Section:
    """With nothing but a caption it is a note at the foot of the page, and gets no card."""

    title: str
    caption: str
    chart: bytes | None = None
    rows: Sequence[tuple[str, ...]] = ()  # the first holds the headings
    steps: list[Step] = field(default_factory=list)

    @property
    def table(self) -> list[tuple[str, ...]]:
        """The rows, less the columns that hold only dashes."""
        columns = (each for each in zip(*self.rows, strict=True) if set(each[1:]) - {"-"})
        return list(zip(*columns, strict=True))

    @property
    def is_note(self) -> bool:
        return not (self.chart or self.table or self.steps)
