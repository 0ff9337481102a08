"""What a page is made of."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ggufkit.paths import without_folders


@dataclass(frozen=True)
class Instruction:
    """Something to do, and the shell's lines that do it."""

    words: str
    commands: list[str] = field(default_factory=list)
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Card:
    """With nothing but a caption it is a note at the foot of the page, and gets no card."""

    title: str
    caption: str
    chart: bytes | None = None
    rows: Sequence[tuple[str, ...]] = ()  # the first holds the headings
    steps: list[Instruction] = field(default_factory=list)

    @property
    def table(self) -> list[tuple[str, ...]]:
        """The rows, less the columns that hold only dashes."""
        columns = (each for each in zip(*self.rows, strict=True) if set(each[1:]) - {"-"})
        return list(zip(*columns, strict=True))

    @property
    def is_note(self) -> bool:
        return not (self.chart or self.table or self.steps)

    def shareable(self, folders: Sequence[Path], stand_ins: Mapping[str, str]) -> "Card":
        """Return the section without local paths, since a page may be published.

        `stand_ins` gives the word that takes the place of each private file in a command.
        """

        def command(line: str) -> str:
            words = [stand_ins.get(word, word) for word in shlex.split(line)]
            return shlex.join(without_folders(words, folders))

        title, caption, rows = without_folders([self.title, self.caption, self.rows], folders)
        steps = [
            Instruction(
                without_folders(step.words, folders), list(map(command, step.commands)), step.tags
            )
            for step in self.steps
        ]
        return replace(self, title=title, caption=caption, rows=list(map(tuple, rows)), steps=steps)
