"""Everything that `repack` and its relatives can be asked to do."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ggufkit.plan.machine import Cards
from ggufkit.rewrite.assignments import file_in
from ggufkit.store.presets import preset_files
from ggufkit.text.corpus import Corpus
from ggufkit.units import amounts, number_of, several, size_of

LEAST = "least"  # in place of a size


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command-line option of the same name."""

    set: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()

    cluster_ngrams: bool = False
    profile: Path | None = None
    corpus: tuple[Path, ...] = ()
    text: Path | None = None  # to report the gain on
    field: str | None = None
    encoding: str | None = None
    tokenizer: Path | None = None
    public_corpus: bool = False
    min_count: int | None = None  # None is 2 for private text, and otherwise 1
    hot_gib: float | None = None
    max_profiled_rows: int | None = None

    table_type: str | None = None
    hot_type: str | None = None
    table_from: Path | None = None
    table_only: bool = False
    upgrade: bool = False

    type: str | None = None
    tensor_type: tuple[str, ...] = ()
    tensor_type_file: Path | None = None
    pure: bool = False
    mix: str | None = None
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    leave_output_tensor: bool = False
    imatrix: Path | None = None
    target: str | None = None

    size: int | str | None = None  # or "least"
    bpw: float | None = None
    fit: bool = False  # `quantize --ram-gib`: the machine is a budget, and nothing is split for it
    calibrate: tuple[Path, ...] = ()
    calibrate_tokens: int | None = None

    merge: bool = False
    max_size: int | None = None
    ram_gib: float | None = None
    vram_gib: Cards | None = None
    unified: bool = False
    ram_gb_s: float | None = None
    vram_gb_s: float | None = None
    reserve_gib: float | None = None
    ctx: int | None = None
    cold_dir: Path | None = None
    layout: str | None = None

    trust_source: bool = False

    def __post_init__(self) -> None:
        """A caller may give paths and sizes as text, and one item or a list for a tuple."""
        for each in fields(self):
            if (value := getattr(self, each.name)) is None:
                continue
            if isinstance(each.default, tuple):
                value = tuple(map(Path if each.type == tuple[Path, ...] else str, several(value)))
            elif each.name == "size" and value == LEAST:
                continue
            elif each.name in ("size", "max_size"):
                value = size_of(value)
            elif each.name == "vram_gib":
                value = cards[0] if len(cards := amounts(each.name, value)) == 1 else cards
            elif each.type == Path | None:
                value = Path(value)
            elif each.type == str | None:
                value = str(value)
            elif each.type in (int, int | None, float | None):
                value = number_of(each.name, value, least=0)
            object.__setattr__(self, each.name, value)

    @property
    def touch_table(self) -> bool:
        wanted = (self.table_type, self.hot_type, self.table_from, self.table_only, self.corpus)
        return self.cluster_ngrams or any(wanted) or self.hot_gib is not None

    @property
    def reads_text(self) -> bool:
        texts = (self.corpus, self.calibrate, self.text, self.tensor_type_file)
        return any(texts) or any(map(file_in, self.set))

    def corpus_of(self, *paths: Path) -> Corpus:
        return Corpus(paths, self.field, self.tokenizer, self.encoding)

    def inputs(self) -> list[Path]:
        """The files that these options name."""
        values = (getattr(self, each.name) for each in fields(self) if each.name != "cold_dir")
        named = [value for value in values if isinstance(value, Path)]
        named += filter(None, map(file_in, self.set))
        named += preset_files(self.layout, self.target)
        return named + self.corpus_of(*self.corpus, *self.calibrate).files()

    def for_manifest(self) -> dict[str, Any]:
        """Return the options that were given, without values of keys or folders of files.

        The writer takes the names of private files out too, as it makes the manifest."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return list(map(plain, value))
            return value.name if isinstance(value, Path) else value

        given = (each for each in fields(self) if getattr(self, each.name) != each.default)
        record = {each.name: plain(getattr(self, each.name)) for each in given}
        return record | ({"set": [edit.partition("=")[0] for edit in self.set]} if self.set else {})
