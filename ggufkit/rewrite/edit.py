"""The edit phase: `--set KEY=VALUE` and `--unset KEY`.

A key keeps its type unless another is given. An edit is refused if it misspells a key that
llama.cpp reads, or introduces a fault: an error that `validate` would report. Faults that the model
already had are tolerated.
"""

import contextlib
import difflib
import json
import logging
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggufkit.container.header import ALIGNMENT_KEY
from ggufkit.container.metadata import INTEGER_KINDS, Kind, Metadata, Value
from ggufkit.container.model import Structure
from ggufkit.decoding import read_text
from ggufkit.errors import InputError, ModelError, UsageError
from ggufkit.experts.usage import embedded_usage
from ggufkit.llamacpp.keys import changed_graph_keys, new_shape_mismatches, string_or_empty
from ggufkit.llamacpp.loader import review
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.options import file_in, key_of
from ggufkit.rewrite.table import table_faults
from ggufkit.table.format import PROFILE_PREFIX

_RESERVED = ("split.", "ggufkit.", ALIGNMENT_KEY)  # These describe the files, not the model.
_ARCHITECTURE = "general.architecture"
_KINDS = {kind.name.lower(): kind for kind in Kind if kind is not Kind.ARRAY} | {"str": Kind.STRING}
_PYTHON_TYPES: dict[Kind, tuple[type, ...]] = {Kind.STRING: (str,), Kind.BOOL: (bool,)}
# A key counts as a misspelling if it differs from a known one by about _WRONG_LETTERS letters. In a
# short key that many can make a different word, so difflib's ratio must also reach _MIN_SIMILARITY.
_WRONG_LETTERS, _MIN_SIMILARITY = 2, 0.85
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeyEdits:
    """The parsed values of --set and --unset."""

    values: Metadata
    removals: tuple[str, ...]
    typed: frozenset[str]  # the keys that were given as KEY:TYPE=VALUE

    @property
    def keys(self) -> list[str]:
        return [*self.values, *self.removals]

    def apply(self, draft: Draft) -> Draft:
        kept = {key: value for key, value in draft.metadata.items() if key not in self.removals}
        return replace(draft, metadata=kept).with_keys(self.values)


def edit_keys(draft: Draft, edits: KeyEdits) -> Draft:
    """Check and apply the edits, and record which of the edited keys may change the logits."""
    _check_spelling(draft, edits)
    edited = edits.apply(draft)
    if edits.keys:
        _require_no_new_fault(draft, edited, edits)
    lossy = changed_graph_keys(draft, edited, edits.keys)
    for how, keys in (("with a new", edits.values), ("without", edits.removals)):
        if named := [key for key in lossy if key in keys]:
            log.info("the model may compute other logits %s %s", how, " and ".join(named))
    return replace(edited, lossy_keys=tuple(lossy))


@contextlib.contextmanager
def blame_edits(edits: KeyEdits, lossy_keys: Sequence[str]) -> Iterator[None]:
    """Turn a `ModelError` into a usage error that blames the edits to `lossy_keys`, if any."""
    try:
        yield
    except ModelError as error:
        if not lossy_keys:
            raise
        flags = sorted({"--unset" if key in edits.removals else "--set" for key in lossy_keys})
        cause = f"with {' and '.join(flags)}, {error.cause}"
        raise UsageError(cause, f"Check {' and '.join(lossy_keys)}") from None


def parse_edits(
    sets: Sequence[str],
    unsets: Sequence[str],
    model: Structure,
    encoding: str | None,
    absent: str = "",
) -> KeyEdits:
    """Parse the values of --set and --unset.

    `absent` replaces "MODEL has no key" in the error message, for when `model` combines several.
    """
    values: dict[str, Value] = {}
    for edit in sets:
        key, value = key_of(edit), _parse_value(edit, model.metadata, encoding)
        if values.setdefault(key, value) != value:
            raise UsageError(f"--set gives {key} two values", "Give it one")
    for key in unsets:
        if key in values:
            raise UsageError(f"--set and --unset both name {key}", "Leave one of them out")
        if key.startswith(_RESERVED) and key != f"{PROFILE_PREFIX}.data":
            raise UsageError(f"{key} describes the files themselves, and cannot be unset")
        if key not in model.metadata:
            near = _nearest_key(key, [k for k in model.metadata if not k.startswith(_RESERVED)])
            raise UsageError(
                f"--unset: {absent or f'{model.path} has no key'} {key!r}",
                f"The nearest is {near}. Correct it, or leave it out" if near else "Leave it out",
            )
    typed = frozenset(key_of(edit) for edit in sets if ":" in edit.partition("=")[0])
    return KeyEdits(values, tuple(dict.fromkeys(unsets)), typed)


def _parse_value(edit: str, metadata: Metadata, encoding: str | None) -> Value:
    """Parse `KEY=VALUE`, `KEY:TYPE=VALUE` or `KEY=@FILE`. An array is written in JSON."""
    name, equals, given = edit.partition("=")
    key, _, type_name = name.partition(":")
    if not key or not equals:
        raise UsageError(f"--set {edit!r} is not KEY=VALUE", "For example: general.name=Mine")
    if key.startswith(_RESERVED):
        raise UsageError(f"{key} describes the files themselves, and cannot be set")
    given = read_text(path, encoding) if (path := file_in(edit)) else given.removeprefix("@")
    kind, is_array = _choose_kind(type_name, metadata.get(key), given)
    allowed = _PYTHON_TYPES.get(kind, (int,) if kind in INTEGER_KINDS else (int, float))
    with contextlib.suppress(ValueError, TypeError, OverflowError, struct.error):
        if kind is Kind.STRING and not is_array:
            return Value.of(kind, given)
        items: Any = json.loads(given) if is_array else [json.loads(given.lower())]
        if isinstance(items, list) and all(type(item) in allowed for item in items):
            return Value.array(kind, items) if is_array else Value.of(kind, items[0])
    raise UsageError(
        f"--set {key}: {given[:40]!r} is not a {kind.name.lower()}{'[]' if is_array else ''}",
        f"Correct the value, or name another type with {key}:TYPE=VALUE",
    )


def _choose_kind(type_name: str, old: Value | None, given: str) -> tuple[Kind, bool]:
    """Return the GGUF type of a new value or of its items, and whether the value is an array.

    Without a `type_name`, an existing key keeps its type, and a new key's is inferred from `given`.
    """
    if type_name:
        if (kind := _KINDS.get(type_name.lower().removesuffix("[]"))) is None:
            remedy = f"Use {', '.join(_KINDS)}, or one with []"
            raise UsageError(f"{type_name!r} is no value type", remedy)
        return kind, type_name.endswith("[]")
    if old:
        return old.item_kind, old.kind is Kind.ARRAY
    with contextlib.suppress(ValueError):
        item = json.loads(given)
        if type(item) is int:
            return (Kind.U32 if 0 <= item < 1 << 32 else Kind.I64), False
        return {bool: Kind.BOOL, float: Kind.F32}.get(type(item), Kind.STRING), False
    return Kind.STRING, False


def _check_spelling(draft: Draft, edits: KeyEdits) -> None:
    """Refuse, or warn about, a new key that looks like a misspelling of a known one.

    llama.cpp silently ignores a misspelt key, so the edit would have no effect. A key that is given
    with a type is assumed to be intended, and gets only the warning.
    """
    renamed = draft.with_keys({k: v for k, v in edits.values.items() if k == _ARCHITECTURE})
    for key, value in edits.values.items():
        if not (meant := _intended_key(key, renamed)):
            continue
        question = f"--set adds the unknown key {key}. Did you mean {meant}?"
        if key not in edits.typed and meant.startswith(("tokenizer.", f"{renamed.architecture}.")):
            example = f"--set {key}:{value.type_name}=VALUE"
            raise UsageError(f"{question} If not, give it a type, as in {example}")
        log.warning("%s", question)


def _intended_key(key: str, model: Structure) -> str | None:
    """Return the key that `key` seems to misspell, or None if `key` is known or resembles none."""
    if key in model.metadata:
        return None
    known = {each.replace("{arch}", model.architecture) for each in _standard_keys()}
    families = (re.sub(r"\\\{\w+\\\}", ".+", re.escape(each)) for each in known if "{" in each)
    if key in known or any(re.fullmatch(family, key) for family in families):
        return None
    candidates = sorted({*model.metadata, *(each for each in known if "{" not in each)})
    similarity = max(1 - _WRONG_LETTERS / len(key), _MIN_SIMILARITY)
    if near := difflib.get_close_matches(key, candidates, 1, similarity):
        return near[0]
    # The architecture's name may have been left out, or be that of another architecture.
    prefixed = (f"{model.architecture}.{rest}" for rest in (key, key.partition(".")[2]))
    return next((each for each in prefixed if each in model.metadata), None)


def _nearest_key(key: str, keys: Collection[str]) -> str | None:
    """Return the most similar of `keys`, preferring one that is `key` with a prefix added."""
    endings = [each for each in keys if each.endswith(f".{key}")]
    return next(iter(difflib.get_close_matches(key, endings or keys, 1, cutoff=0)), None)


def _standard_keys() -> Iterator[str]:
    """Yield the key names that the `gguf` package lists, with placeholders such as {arch}."""
    from gguf.constants import Keys  # This is slow to import.

    groups: list[type] = [Keys]
    while groups:
        for name, item in vars(groups.pop()).items():
            if isinstance(item, type):
                groups.append(item)
            elif name.isupper() and isinstance(item, str):
                yield item


def _require_no_new_fault(before: Draft, after: Draft, edits: KeyEdits) -> None:
    if not (fault := next(_new_faults(before, after, edits.keys), None)):
        return
    blamed = _keys_named_in(fault, edits.keys, after) or edits.keys
    changes = [f"with that {key}" if key in edits.values else f"without {key}" for key in blamed]
    remedy = "Give another value, or leave the key as it is"
    if all(key in edits.removals for key in blamed):
        remedy = "Keep the key, or give it another value with --set"
    cause = fault.removeprefix(f"{before.path}: ")
    raise UsageError(f"{before.path} would not load {' and '.join(changes)} ({cause})", remedy)


def _new_faults(before: Draft, after: Draft, keys: Sequence[str]) -> Iterator[str]:
    """Yield the faults that editing `keys` has caused.

    Checking a faulty header may stop early, so fixing one fault can reveal others that were already
    there. In that case only a fault that names an edited key is blamed on the edit.
    """
    new, _ = _faults(after)
    old, ended_early = _faults(before) if new else ([], False)
    for fault in new:
        if fault not in old and (not ended_early or _keys_named_in(fault, keys, after)):
            yield fault
    yield from new_shape_mismatches(before, after)


def _faults(draft: Draft) -> tuple[list[str], bool]:
    """Return the metadata errors that `validate` would find, and whether checking stopped early."""
    header = review(draft)
    faults = [error.cause for error in header.errors]
    ended_early = bool(faults and header.unchecked)
    try:
        faults += table_faults(draft)
        embedded_usage(draft)  # Reading the expert counts needs the keys for layers and experts.
    except (ModelError, InputError, UsageError) as error:
        faults.append(error.cause)
    return faults, ended_early


def _keys_named_in(fault: str, keys: Sequence[str], draft: Draft) -> list[str]:
    """Return those of `keys` that a fault mentions, with or without the architecture's prefix."""
    prefix = f"{string_or_empty(draft, _ARCHITECTURE)}."
    words = re.findall(r"\w+(?:[.-]\w+)*", fault)
    return [key for key in keys if key in words or key.removeprefix(prefix) in words]
