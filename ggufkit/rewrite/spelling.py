"""Misspelt keys: telling one in `--set` from a new key, and finding what `--unset` meant."""

import difflib
import re
from collections.abc import Collection, Iterator

from ggufkit.container.model import Structure

_SLIPS = 2  # about how many wrong letters a misspelling has
_LEAST_LIKENESS = 0.85  # in a short key, two letters make another word


def meant_key(key: str, model: Structure) -> str | None:
    """The nearest key, if `key` is neither in the model nor a known one, but is close to one."""
    if key in model.metadata:
        return None
    known = {each.replace("{arch}", model.architecture) for each in _standard_keys()}
    families = (re.sub(r"\\\{\w+\\\}", ".+", re.escape(each)) for each in known if "{" in each)
    if key in known or any(re.fullmatch(family, key) for family in families):
        return None
    candidates = sorted({*model.metadata, *(each for each in known if "{" not in each)})
    likeness = max(1 - _SLIPS / len(key), _LEAST_LIKENESS)
    if near := difflib.get_close_matches(key, candidates, 1, likeness):
        return near[0]
    # The architecture's name was left out, or is that of another.
    own = (f"{model.architecture}.{rest}" for rest in (key, key.partition(".")[2]))
    return next((each for each in own if each in model.metadata), None)


def nearest_key(key: str, keys: Collection[str]) -> str | None:
    """One that ends as `key` does, in case its start was left out. Else the most alike."""
    endings = [each for each in keys if each.endswith(f".{key}")]
    return next(iter(difflib.get_close_matches(key, endings or keys, 1, cutoff=0)), None)


def _standard_keys() -> Iterator[str]:
    """From the `gguf` package, which is slow to import."""
    from gguf.constants import Keys

    groups: list[type] = [Keys]
    while groups:
        for name, item in vars(groups.pop()).items():
            if isinstance(item, type):
                groups.append(item)
            elif name.isupper() and isinstance(item, str):
                yield item
