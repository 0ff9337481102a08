"""What was asked, in groups that check themselves. The steps read this, and never the options."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.container.metadata import Metadata
from ggufkit.container.model import Model, open_model
from ggufkit.decoding import require_encoding
from ggufkit.errors import OutputError, UsageError, unused
from ggufkit.job import Job
from ggufkit.llamacpp.targets import Target, load_target
from ggufkit.plan.machine import Details, Machine, machine_of
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import KEEP, Rule, TypeRequest
from ggufkit.rewrite.assignments import parse_assignments, parse_removals
from ggufkit.rewrite.materials import Materials
from ggufkit.rewrite.options import Options
from ggufkit.store.manifest import Manifest, manifest_of
from ggufkit.store.presets import Layout, load_layout
from ggufkit.table.profile import Profile
from ggufkit.text.corpus import Corpus
from ggufkit.units import GIB

_NOT_FOR_A_TABLE_ALONE = (
    "type",
    "tensor_type",
    "tensor_type_file",
    "output_tensor_type",
    "token_embedding_type",
    "leave_output_tensor",
    "imatrix",
    "profile",
    "corpus",
    "public_corpus",
    "max_size",
    "ram_gib",
    "size",
    "bpw",
    "calibrate",
    "unset",
)


@dataclass(frozen=True)
class TableRequest:
    cluster: bool = False
    drop: bool = False  # keep only the profiled rows
    type: str | None = None
    keep: bool = False  # its type, whatever a mix would give it
    hot_type: str | None = None
    hot_bytes: int | None = None
    max_profiled_rows: int | None = None
    donor: Model | None = None  # of the rows
    alone: bool = False  # write nothing else
    corpus: Corpus = Corpus()  # its field and tokenizer serve `text` too
    min_count: int | None = None
    text: Path | None = None  # to report the gain on
    reseal: bool = False  # a paged table may have been edited, and so needs a new id
    upgrade: bool = False  # a paged table, to the newest format

    def __post_init__(self) -> None:
        if self.corpus.field and not (self.corpus.paths or self.text):
            raise unused("--field", "--corpus, --text or --calibrate")

    @property
    def clusters(self) -> bool:
        return self.cluster or self.drop

    @property
    def changes_rows(self) -> bool:
        return any((self.type, self.drop, self.hot_type, self.donor, self.alone))

    def __bool__(self) -> bool:
        corpus = replace(self.corpus, encoding=None)  # It may be meant for another file.
        return replace(self, reseal=False, keep=False, corpus=corpus) != TableRequest()


@dataclass(frozen=True)
class Budget:
    """Exactly one of these is set."""

    size: int | str | None = None  # or LEAST
    bpw: float | None = None
    machine: Machine | None = None


@dataclass(frozen=True)
class ShardRequest:
    merge: bool = False
    max_size: int | None = None
    cold_dir: Path | None = None  # None if that is the output's own folder


@dataclass(frozen=True)
class Request:
    main: Path
    job: Job
    earlier: Manifest | None  # the source's
    edits: Metadata
    removals: tuple[str, ...]  # of keys
    types: TypeRequest
    table: TableRequest
    machine: Machine | None
    shards: ShardRequest
    layout: Layout | None
    target: Target | None
    budget: Budget | None
    materials: Materials

    def __post_init__(self) -> None:
        if self.shards.merge and (self.machine or self.shards.max_size is not None):
            raise UsageError("a merge gives one file, and a split several", "Ask for one of them")
        if self.imatrix and self.profile and self.profile.experts and not self.encodes:
            raise unused("--imatrix", "--type, where --profile counts the experts")
        profile = self.profile
        if profile and not (profile.counts_ngrams or profile.experts or self.encodes):
            raise unused("--profile", "a type or a size, as it holds only a calibration")
        if self.materials.options.calibrate and not self.encodes:
            raise unused("--calibrate", "a type or a size")
        if self.table.min_count and not (self.table.corpus.paths or self.ngram_profile):
            raise unused("--min-count", "n-grams from --corpus or --profile")
        if self.declares_source_public and self.table.text:
            raise unused("--public-corpus", "--corpus, --profile or --calibrate")

    @property
    def profile(self) -> Profile | None:
        return self.materials.profile

    @property
    def imatrix(self) -> Imatrix | None:
        return self.materials.imatrix

    @property
    def encodes(self) -> bool:
        return bool(self.types or self.target or self.budget)

    @property
    def declares_source_public(self) -> bool:
        """Whether --public-corpus can only mean the text that the source was ordered by."""
        options = self.materials.options
        others = options.corpus or options.profile or options.calibrate
        return options.public_corpus and not others

    @property
    def ngram_profile(self) -> Profile | None:
        """`profile`, unless it has only other things."""
        profile = self.profile
        return profile if profile and profile.counts_ngrams else None


def require_a_change(options: Options) -> None:
    if options == Options(trust_source=options.trust_source):
        raise UsageError(
            "nothing to change was named",
            "Try --cluster-ngrams, --table-type, --type or --set; `ggufkit plan` says which "
            "would help",
        )


def request_of(options: Options, main: Path, materials: Materials) -> Request:
    """Reads the small files that the options name, and refuses options that do not go together."""
    if options.table_only:
        for name in _NOT_FOR_A_TABLE_ALONE:
            if getattr(options, name) != getattr(Options(), name):
                raise UsageError(
                    f"--table-only writes nothing but the table, so --{name.replace('_', '-')} "
                    "has no effect",
                    "Leave it out; the table's type goes by --table-type",
                )
    layout = load_layout(options.layout) if options.layout else None
    if options.calibrate_tokens is not None and not options.calibrate:
        raise unused("--calibrate-tokens", "--calibrate")
    if options.encoding:
        require_encoding(options.encoding)
        if not options.reads_text:
            raise unused("--encoding", "text from --corpus, --calibrate or --set KEY=@FILE")
    source, machine = materials.source, _machine(options, layout)
    edits = parse_assignments(options.set, source.metadata, options.encoding)
    return Request(
        main,
        materials.job,
        earlier=manifest_of(source),
        edits=edits,
        removals=parse_removals(options.unset, source, edits),
        budget=_budget(options, machine),
        types=_types(options, materials.rules),
        table=_table(options),
        machine=None if options.fit else machine,
        shards=_shards(options, main),
        layout=layout,
        target=load_target(options.target) if options.target else None,
        materials=materials,
    )


def _budget(options: Options, machine: Machine | None) -> Budget | None:
    if options.fit and not machine:
        raise unused("fit", "--ram-gib")
    if options.size is None and options.bpw is None and not options.fit:
        return None
    goals = {
        "a TYPE": options.type,
        "--size": options.size,
        "--bpw": options.bpw,
        "--ram-gib": machine,
    }
    if (given := [name for name, goal in goals.items() if goal is not None])[1:]:
        raise UsageError(
            f"{given[0]} and {given[1]} cannot both choose one model's types", "Give one"
        )
    return Budget(options.size, options.bpw, machine)


def _types(options: Options, rules: tuple[Rule, ...]) -> TypeRequest:
    if options.leave_output_tensor and options.output_tensor_type:
        raise UsageError("--leave-output-tensor and --output-tensor-type disagree", "Leave one out")
    return TypeRequest(
        options.type,
        rules,
        options.pure,
        options.mix,
        output=KEEP if options.leave_output_tensor else options.output_tensor_type,
        embedding=options.token_embedding_type,
    )


def _table(options: Options) -> TableRequest:
    drop, keep = ((options.table_type or "").lower() == word for word in ("drop", KEEP))
    reads_text = options.corpus or options.text or not options.calibrate
    return TableRequest(
        cluster=options.cluster_ngrams,
        drop=drop,
        type=None if drop or keep else options.table_type,
        keep=keep,
        hot_type=options.hot_type,
        hot_bytes=None if options.hot_gib is None else int(options.hot_gib * GIB),
        max_profiled_rows=options.max_profiled_rows,
        donor=open_model(options.table_from) if options.table_from else None,
        alone=options.table_only,
        corpus=options.corpus_of(*options.corpus) if reads_text else Corpus(),
        min_count=options.min_count,
        text=options.text,
        reseal=options.trust_source,
        upgrade=options.upgrade,
    )


def _machine(options: Options, layout: Layout | None) -> Machine | None:
    """The drive is not taken from this machine, so that the same options give the same bytes."""
    details = Details(*(getattr(options, name) for name in Details._fields))
    if options.ram_gib is not None:
        return machine_of(layout or load_layout("nvme"), options.ram_gib, details)
    details.refuse_alone(cold_dir=options.cold_dir)
    return None


def _shards(options: Options, main: Path) -> ShardRequest:
    folder = options.cold_dir
    if folder and not folder.is_dir():
        raise OutputError(f"the folder {folder} does not exist", "Create it first")
    beside = folder and folder.resolve() == main.parent.resolve()
    return ShardRequest(options.merge, options.max_size, None if beside else folder)
