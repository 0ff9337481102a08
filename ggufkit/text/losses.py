"""The count of what a corpus holds and the model does not get."""

import logging
import re
from collections import Counter
from collections.abc import Iterator

from ggufkit.errors import InputError

# An id, a name, an address or a date.
_LABEL = re.compile(r"[\w.,:;/+=@?&%#~-]*|[\d\s.,:/+-]*", re.ASCII)
_MEDIA = ("image", "audio", "video", "file", "document")
_MOST_KINDS = 12
log = logging.getLogger(__name__)


def prose_in(value: object) -> int:
    """The characters of all the strings in a JSON value, labels aside."""
    return sum(len(each) for each in strings_in(value) if not _LABEL.fullmatch(each))


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


class Tally(Counter[str]):
    """By kinds, named as they are to be printed. A file can name any number of them."""

    def add(self, kind: str, amount: int = 1) -> None:
        if amount:
            self[kind if kind in self or len(self) < _MOST_KINDS else "others"] += amount


class Losses:
    def __init__(self) -> None:
        self.by_template = Tally()  # characters
        self.unread = Tally()  # characters
        self.not_text = Tally()  # parts
        self.simplified = Rejections()
        self.rejected = Rejections()
        self.lone_replies = 0
        self.replaced = 0  # U+FFFD characters that the file itself holds

    def add_part(self, kind: str, part: object) -> None:
        """One that is not text."""
        medium = next((each for each in _MEDIA if each in kind), None)
        self.not_text.add(medium or kind[:40])
        if not medium:
            self.unread.add("parts of other types", prose_in(part))

    def report(self, name: str) -> None:
        for kinds, heading in (
            (self.by_template, "the model's chat template leaves out %s characters"),
            (self.unread, "%s characters are not counted"),
            (self.not_text, "what is not text is left out, %s in all"),
        ):
            if total := kinds.total():
                each = ", ".join(f"{kind}: {count:,}" for kind, count in (+kinds).most_common())
                log.warning("%s: %s (%s)", name, heading % f"{total:,}", each)
        if self.simplified.count:
            log.warning(
                "%s: the model's chat template takes %s only in a simpler form. The first is %s",
                *(name, self.simplified.amount, self.simplified.first),
            )
        if self.rejected.count:
            log.warning(
                "%s: skipped %s that the model's chat template rejects. The first is %s",
                *(name, self.rejected.amount, self.rejected.first),
            )
        if self.replaced:
            log.warning(
                "%s holds U+FFFD, %s in all. Those characters were lost before the file was saved",
                *(name, f"{self.replaced:,}"),
            )
        if self.lone_replies:
            log.warning(
                "%s: replies with no request are counted after an empty question, %s in all. "
                "Add the requests: a batch's input file, or llama-server's --log-prompts-dir",
                *(name, f"{self.lone_replies:,}"),
            )


class Rejections:
    """Conversations on which a template failed."""

    def __init__(self) -> None:
        self.count, self.first = 0, ""

    def add(self, place: str, cause: str) -> None:
        self.count += 1
        self.first = self.first or f"{place} ({' '.join(cause.split())[:200]})"

    def refusal(self) -> InputError:
        return InputError(
            f"the model's chat template rejects every conversation. The first is {self.first}. "
            'Give plain "text" records instead, or mend the template with `ggufkit repack --set`'
        )

    @property
    def amount(self) -> str:
        return f"{self.count:,} conversation{'s' * (self.count != 1)}"
