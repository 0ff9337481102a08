"""The options of `repack`, `quantize`, `split` and `merge`, and checks that they are compatible."""

import os
import sys
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ggufkit.decoding import require_encoding
from ggufkit.errors import OutputError, UsageError, unused_option
from ggufkit.llamacpp.targets import load_target
from ggufkit.plan.machine import GpuSizes, Machine, MachineOptions, machine_of
from ggufkit.presets import DriveLayout, load_layout, preset_files
from ggufkit.quant.policy import KEEP, Rule, TypeRequest
from ggufkit.text.corpus import AUTO_TEXT, Corpus, calibration_paths
from ggufkit.units import as_numbers, as_size, as_tuple, with_unit

LEAST = "least"  # As a size, this asks for the smallest model that can be made.
_AMPLE_RAM_GIB = 1 << 20  # for a model that lies on the GPUs, whatever the RAM
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
_TYPE_OPTIONS = (
    *("type", "types_from", "tensor_type", "tensor_type_file"),
    *("output_tensor_type", "token_embedding_type", "leave_output_tensor"),
)
_NOT_WITH_TABLE_ONLY = (
    *_TYPE_OPTIONS,
    *("imatrix", "profile", "corpus", "public_corpus", "calibrate"),
    *("max_size", "ram_gib", "size", "bpw", "unset", "rotate"),
)
_FOLDERS = ("cold_dir", "engine")
_FLAGS_NOT_IN_QUANTIZE = ("--corpus", "--text", "--cluster-ngrams", "--set KEY=@FILE")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that changes an output's bytes. Each field is the flag of the same name.

    Paths, sizes and numbers may be given as strings, and a repeatable option as one item or a list.
    """

    set: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()

    cluster_ngrams: bool = False
    profile: Path | None = None
    corpus: tuple[Path, ...] = ()
    text: Path | None = None  # held-out text, on which the benefit of clustering is reported
    field: str | None = None
    encoding: str | None = None
    tokenizer: Path | None = None
    public_corpus: bool = False
    min_count: _Count | None = None  # None means 2 for private text, and otherwise 1.
    hot_gib: _Amount | None = None
    max_profiled_rows: _Count | None = None

    table_type: str | None = None
    hot_type: str | None = None
    table_from: Path | None = None
    table_only: bool = False
    upgrade: bool = False

    type: str | None = None
    tensor_type: tuple[str, ...] = ()
    tensor_type_file: Path | None = None
    types_from: str | None = None  # a path, or an address on the hub
    pure: bool = False
    mix: str | None = None
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    leave_output_tensor: bool = False
    imatrix: Path | None = None
    target: str | None = None
    rotate: bool = False

    size: int | str | None = None  # bytes, or LEAST
    bpw: _Amount | None = None
    # If set, `ram_gib` is a budget for choosing types, and does not split. Without `ram_gib`, the
    # budget is `vram_gib`, and the model must lie wholly on the GPUs.
    fit: bool = False
    calibrate: tuple[Path, ...] = ()
    calibrate_tokens: _Count | None = None
    engine: Path | None = None  # the folder of the llama.cpp that runs the model for `calibrate`

    merge: bool = False
    max_size: int | None = None
    ram_gib: _Amount | None = None
    vram_gib: GpuSizes | None = None
    unified: bool = False
    ram_gb_s: _Amount | None = None
    vram_gb_s: _Amount | None = None
    reserve_gib: _Amount | None = None
    ctx: _Count | None = None
    cores: _Count | None = None
    system: str | None = None
    machine: str | None = None  # a preset, which fills those of the fields above that are unset
    cold_dir: Path | None = None
    layout: str | None = None

    trust_source: bool = False

    def __post_init__(self) -> None:
        ram_gib, details = self._machine_options().with_preset(self.ram_gib)
        given = vars(self) | details._asdict() | {"ram_gib": ram_gib}
        for each in fields(self):
            value = given[each.name]
            object.__setattr__(self, each.name, None if value is None else _convert(each, value))

    def _machine_options(self) -> MachineOptions:
        return MachineOptions(*(getattr(self, name) for name in MachineOptions._fields))

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, by name."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    @property
    def has_budget(self) -> bool:
        return self.size is not None or self.bpw is not None or self.fit

    @property
    def changes_types(self) -> bool:
        """Whether new tensor types are requested: by name, by --target or by a budget."""
        return self.has_budget or any(getattr(self, name) for name in (*_TYPE_OPTIONS, "target"))

    @property
    def splits_for_machine(self) -> bool:
        return self.ram_gib is not None and not self.fit

    @property
    def fits_gpu(self) -> bool:
        return self.fit and self.ram_gib is None

    @property
    def drops_rows(self) -> bool:
        return (self.table_type or "").lower() == "drop"

    @property
    def new_table_type(self) -> str | None:
        """The value of --table-type, unless that is `keep` or `drop`."""
        return None if (self.table_type or "").lower() in (KEEP, "drop") else self.table_type

    @property
    def declares_source_public(self) -> bool:
        """Whether --public-corpus was given without any text.

        It then refers to the text by which the source's table was clustered earlier.
        """
        return self.public_corpus and not (self.corpus or self.profile or self.calibrate)

    @property
    def own_calibration(self) -> list[Path]:
        """The user's calibration text, without the text that ships with ggufkit."""
        return [path for path in self.calibrate if path != AUTO_TEXT]

    @property
    def reads_text(self) -> bool:
        texts = (self.corpus, self.own_calibration, self.text, self.tensor_type_file)
        return any(texts) or any(map(file_in, self.set))

    def corpus_of(self, *paths: Path) -> Corpus:
        return Corpus(paths, self.field, self.tokenizer, self.encoding)

    def input_files(self) -> list[Path]:
        """Return every file that the options name, so that no output overwrites one of them."""
        values = (value for name, value in self.given().items() if name not in _FOLDERS)
        named = [value for value in values if isinstance(value, Path)]
        named += filter(None, map(file_in, self.set))
        named += preset_files(self.layout, self.target)
        return named + self.corpus_of(*self.corpus, *self.calibrate).files()

    def for_manifest(self) -> dict[str, Any]:
        """Return the non-default options as JSON types, without --set's values or any directory.

        The writer later removes the names of private files too.
        """
        given = self.given()
        if self.set:
            given["set"] = [edit.partition("=")[0] for edit in self.set]
        if self.calibrate:
            given["calibrate"] = ["auto" if path == AUTO_TEXT else path for path in self.calibrate]
        if self.engine:
            given["engine"] = True
        if self.types_from:
            given["types_from"] = Path(self.types_from)
        return {name: _basenames(value) for name, value in given.items()}

    def type_request(self, rules: tuple[Rule, ...], copied: Mapping[str, str]) -> TypeRequest:
        if self.leave_output_tensor and self.output_tensor_type:
            cause = "--leave-output-tensor and --output-tensor-type disagree"
            raise UsageError(cause, "Leave one out")
        output = KEEP if self.leave_output_tensor else self.output_tensor_type
        embedding = self.token_embedding_type
        return TypeRequest(self.type, rules, self.pure, self.mix, output, embedding, copied)

    def host(self, layout: DriveLayout | None) -> Machine | None:
        """Return the machine that --ram-gib and the related options describe, or None without them.

        Nothing is detected from the host, so that the same options give the same output anywhere.
        """
        details = self._machine_options()
        if self.ram_gib is not None:
            return machine_of(layout or load_layout("nvme"), self.ram_gib, details)
        if self.fits_gpu:
            details._replace(vram_gib=None, ctx=None).require_unset(cold_dir=self.cold_dir)
            return machine_of(load_layout("nvme"), _AMPLE_RAM_GIB, details)
        details.require_unset(cold_dir=self.cold_dir)
        return None

    def cold_folder(self, out_path: Path) -> Path | None:
        """Return --cold-dir, or None if it is unset or is the directory of `out_path` anyway."""
        if self.cold_dir and self.cold_dir.resolve() != out_path.parent.resolve():
            return self.cold_dir
        return None


def _convert(field: Field[Any], value: Any) -> Any:
    """Return `value` in the type that `field` is annotated with."""
    if field.name in ("size", "max_size"):
        return value if (field.name, value) == ("size", LEAST) else as_size(value)
    if field.name == "vram_gib":
        cards = as_numbers(field.name, value)
        return cards[0] if len(cards) == 1 else cards
    if field.name == "calibrate":
        return calibration_paths(value)
    try:
        if field.name.endswith(("_gib", "ctx", "count", "rows", "tokens")):
            value = with_unit(field.name, value)
        items = as_tuple(value) if isinstance(field.default, tuple) else value
        plain = msgspec.to_builtins(items, enc_hook=_to_builtin)
        return msgspec.convert(plain, field.type, strict=False, dec_hook=lambda _, text: Path(text))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{field.name} cannot be {value!r}", str(error)) from None


def _to_builtin(item: Any) -> str | float:
    """Convert a path to a string, or a NumPy number to a float."""
    return os.fsdecode(item) if isinstance(item, os.PathLike) else float(item)


def _basenames(value: Any) -> Any:
    """Replace each path in an option's value with its file name."""
    if isinstance(value, tuple | list):
        return list(map(_basenames, value))
    return value.name if isinstance(value, Path) else value


def key_of(edit: str) -> str:
    """Return the KEY of `KEY=VALUE` or `KEY:TYPE=VALUE`."""
    return edit.partition("=")[0].partition(":")[0]


def file_in(edit: str) -> Path | None:
    """Return the FILE of `KEY=@FILE`. A value that itself starts with `@` is written with `@@`."""
    given = edit.partition("=")[2]
    return Path(given[1:]) if given.startswith("@") and not given.startswith("@@") else None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def join_flags(command: str, *flags: str) -> str:
    """Join flags into "A, B or C" for an error message, leaving out those that `command` lacks."""
    if command == "quantize":
        flags = tuple(flag for flag in flags if flag not in _FLAGS_NOT_IN_QUANTIZE)
    *others, last = flags
    return f"{', '.join(others)} or {last}" if others else last


def check_options(options: Options, command: str) -> None:
    """Refuse options that contradict each other, or that would have no effect on any model."""
    given = options.given()
    if options.table_only and (idle := [name for name in _NOT_WITH_TABLE_ONLY if name in given]):
        raise UsageError(
            f"--table-only writes nothing but the table, so {flag_of(idle[0])} has no effect",
            "Leave it out; the table's type goes by --table-type",
        )
    for name in ("calibrate_tokens", "engine"):
        if name in given and not options.calibrate:
            raise unused_option(flag_of(name), "--calibrate")
    if options.calibrate and not options.changes_types:
        raise unused_option("--calibrate", "a type or a size")
    if options.rotate and options.target and not (target := load_target(options.target)).rotated:
        raise UsageError(f"{target.name} cannot run rotated weights", "Leave out --rotate")
    if options.encoding:
        require_encoding(options.encoding)
        if not options.reads_text:
            sources = join_flags(command, "--corpus", "--calibrate", "--set KEY=@FILE")
            raise unused_option("--encoding", f"text from {sources}")
    if options.field and not (options.corpus or options.text or options.own_calibration):
        raise unused_option("--field", join_flags(command, "--corpus", "--text", "--calibrate"))
    if options.declares_source_public and options.text:
        raise unused_option("--public-corpus", "--corpus, --profile or --calibrate")
    if options.fits_gpu and not any(as_tuple(options.vram_gib)):
        raise UsageError("there is no memory to fit", "Give --vram-gib above 0, or --ram-gib")
    goals: list[str] = [name for name in ("type", "types_from", "size", "bpw") if name in given]
    if options.has_budget:
        goals += [name for name in ("ram_gib", "vram_gib") if name in given][:1]
    if len(goals) > 1:
        first, second = ("a TYPE" if name == "type" else flag_of(name) for name in goals[:2])
        raise UsageError(f"{first} and {second} cannot both choose one model's types", "Give one")
    options.type_request(tuple(map(Rule.parse, options.tensor_type)), {})  # It checks the names.
    if options.merge and (options.splits_for_machine or options.max_size is not None):
        raise UsageError("a merge gives one file, and a split several", "Ask for one of them")
    if options.cold_dir and not options.cold_dir.is_dir():
        raise OutputError(f"the folder {options.cold_dir} does not exist", "Create it first")
