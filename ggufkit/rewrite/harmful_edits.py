"""Refusing an edit of keys that gives a model a fault. Faults that it already had may stay."""

import re
from collections.abc import Iterator, Sequence

from ggufkit.container.tensors import TABLE
from ggufkit.errors import InputError, ModelError, UsageError
from ggufkit.experts.usage import embedded_usage
from ggufkit.llamacpp.keys import lost_agreements
from ggufkit.llamacpp.loader import review
from ggufkit.llamacpp.vocabulary import text_of
from ggufkit.rewrite.draft import Draft
from ggufkit.table.format import stub_for
from ggufkit.table.geometry import faults_of_heads, has_table, read_geometry, require_shape
from ggufkit.table.paged import is_paged, open_table_files


def require_harmless(
    before: Draft, after: Draft, edits: Sequence[str], removals: Sequence[str]
) -> None:
    """`edits` and `removals` are the keys of --set and --unset, by which the drafts differ."""
    keys = [*edits, *removals]
    if not (fault := next(_new_faults(before, after, keys), None)):
        return
    blamed = _named_in(fault, keys, after) or keys
    changes = [f"with that {key}" if key in edits else f"without {key}" for key in blamed]
    remedy = "Give another value, or leave the key as it is"
    if all(key in removals for key in blamed):
        remedy = "Keep the key, or give it another value with --set"
    cause = fault.removeprefix(f"{before.path}: ")
    raise UsageError(f"{before.path} would not load {' and '.join(changes)} ({cause})", remedy)


def _new_faults(before: Draft, after: Draft, keys: Sequence[str]) -> Iterator[str]:
    """A faulty file's review may end early, so mending it can bring older faults to light. There,
    only a fault that names an edited key is blamed on the edit."""
    new, _ = _faults(after)
    old, ended_early = _faults(before) if new else ([], False)
    for fault in new:
        if fault not in old and (not ended_early or _named_in(fault, keys, after)):
            yield fault
    yield from lost_agreements(before, after)


def _faults(draft: Draft) -> tuple[list[str], bool]:
    """The errors that `validate` would find in the keys, and whether they hid any checks."""
    header = review(draft)
    faults = [_cause(error.message) for error in header.errors]
    ended_early = bool(faults and header.unchecked)
    try:
        faults += _table_faults(draft)
        embedded_usage(draft)  # The counts are read by the keys for layers and experts.
    except (ModelError, InputError, UsageError) as error:
        faults.append(_cause(str(error)))
    return faults, ended_early


def _table_faults(draft: Draft) -> Iterator[str]:
    if not (has_table(draft) or is_paged(draft)):
        return
    geometry, source = read_geometry(draft), draft.source
    if not (table := source.tensors.get(TABLE)):
        return
    if is_paged(source):
        paging = open_table_files(source).paging
        require_shape(draft, geometry, paging.width, paging.rows)
        if stub_for(geometry).shape != table.shape:
            yield "the stub of its paged table was made for other heads"
    elif table.type.known:
        require_shape(draft, geometry, table.width, table.rows)
    yield from faults_of_heads(draft, geometry)


def _cause(message: str) -> str:
    """A message without its last sentence, which is a remedy for a file that came that way."""
    return message.rpartition(". ")[0] or message


def _named_in(fault: str, keys: Sequence[str], draft: Draft) -> list[str]:
    """Messages may leave out the architecture's name, with which many keys start."""
    prefix = f"{text_of(draft, 'general.architecture')}."
    words = re.findall(r"\w+(?:[.-]\w+)*", fault)
    return [key for key in keys if key in words or key.removeprefix(prefix) in words]
