"""Telling apart the arguments of `quantize`: [MODEL...] [OUT.gguf] TYPE... [THREADS]."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import click

from ggufkit.errors import ModelError, UsageError
from ggufkit.store.locate import distinct_models, find_model
from ggufkit.store.manifest import manifest_of


class Words(NamedTuple):
    model: tuple[Path, ...]  # a glob may give every shard
    output: str | None
    types: tuple[str, ...]
    threads: int  # 0 if not given


def read_words(words: tuple[str, ...], output: str | None, needs_type: bool = True) -> Words:
    """Whatever cannot be a file is taken for a type, so that a misspelt one is refused as that."""
    if not needs_type and all(_is_file(word) or Path(word).is_dir() for word in words):
        paths = tuple(map(Path, words))
        if output is None and paths[1:] and not paths[-1].exists():  # in llama-quantize's order
            return Words(paths[:-1], words[-1], (), 0)
        return Words(paths, output, (), 0)
    if not words:
        raise click.UsageError("Missing argument TYPE. Give one, or --size, --bpw or --ram-gib.")
    threads = 0
    if words[1:] and words[-1].isdecimal() and not _is_file(words[-2]):
        words, threads = words[:-1], int(words[-1])
    if Path(words[-1]).suffix == ".gguf":
        raise click.UsageError(
            "The last argument is the TYPE, unless you give --size, --bpw or --ram-gib. The output "
            "goes after -o."
        )
    count = 0
    if words[1:] and (Path(words[0]).exists() or not _looks_like_a_type(words[0])):
        count = 1 + len([*itertools.takewhile(_is_file, words[1:-1])])
        if _looks_like_a_type(words[0]) and words[count + 1 :]:
            raise UsageError(
                f"{words[0]} is both a type and a path here. Write ./{words[0]} for the path, or "
                "name the model first"
            )
    paths, types = tuple(map(Path, words[:count])), words[count:]
    if output is None and _ends_with_an_output(paths, types):
        paths, output = paths[:-1], words[count - 1]
    return Words(paths, output, types, threads)


def _looks_like_a_type(word: str) -> bool:
    return bool(re.fullmatch(r"(?i)([it]?q|mxfp|int|b?f|fp)\d\w*", word))


def _is_file(word: str) -> bool:
    path = Path(word)
    return path.suffix == ".gguf" or path.name != word or path.is_file()


def _ends_with_an_output(paths: tuple[Path, ...], types: tuple[str, ...]) -> bool:
    """A shell glob over two models looks the same, so an OUT that exists must be what this very
    command made."""
    if len(distinct_models(paths)) != 2 or len(distinct_models(paths[:-1])) != 1:
        return False
    if not paths[-1].is_file():
        return True
    with contextlib.suppress(ModelError):
        manifest, source = manifest_of(find_model(paths[-1])), find_model(paths[0]).path.name
        if manifest and (manifest.options.get("type"),) == types:
            if source in (entry.name for entry in manifest.source):
                return True
    raise UsageError(
        f"{paths[0]} and {paths[-1]} are different models. Name one, or to replace the second, "
        "give it after -o and add --force"
    )
