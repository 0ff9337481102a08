"""Everything that `repack` and its relatives can be asked to do."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ggufkit.text.corpus import Corpus


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command-line option of the same name."""

    set: tuple[str, ...] = ()

    cluster_ngrams: bool = False
    profile: Path | None = None
    corpus: tuple[Path, ...] = ()
    text: Path | None = None  # to report the gain on
    field: str | None = None
    tokenizer: Path | None = None
    min_count: int = 1
    hot_gib: float | None = None
    max_profiled_rows: int | None = None

    merge: bool = False
    max_size: int | None = None

    def corpus_of(self, *paths: Path) -> Corpus:
        return Corpus(paths, self.field, self.tokenizer)

    def inputs(self) -> list[Path]:
        """The files that these options name."""
        values = (getattr(self, each.name) for each in fields(self) if each.name != "cold_dir")
        named = [value for value in values if isinstance(value, Path)]
        return named + self.corpus_of(*self.corpus).files()

    def for_manifest(self) -> dict[str, Any]:
        """The options that were given. Files go by name only: a manifest gets published."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return list(map(plain, value))
            return value.name if isinstance(value, Path) else value

        given = (each for each in fields(self) if getattr(self, each.name) != each.default)
        record = {each.name: plain(getattr(self, each.name)) for each in given}
        return record | ({"set": [edit.partition("=")[0] for edit in self.set]} if self.set else {})
