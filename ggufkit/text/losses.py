"""Count and report what a corpus file holds that does not reach the model."""

import logging
import re
from collections import Counter
from dataclasses import dataclass

# An id, a name, an address or a date.
_LABEL = re.compile(r"[\w.,:;/+=@?&%#~-]*|[\d\s.,:/+-]*", re.ASCII)
_MEDIA = ("image", "audio", "video", "file", "document")
_MAX_KINDS = 12
log = logging.getLogger(__name__)


def prose_length(value: object) -> int:
    """Count the characters of the strings in a JSON value, except those that are mere labels."""
    if isinstance(value, str):
        return 0 if _LABEL.fullmatch(value) else len(value)
    if isinstance(value, dict):
        return sum(map(prose_length, value.values()))
    return sum(map(prose_length, value)) if isinstance(value, list) else 0


class Tally(Counter[str]):
    """Counts by kind. A file can name any number of kinds, so later ones count as "others"."""

    def add(self, kind: str, amount: int = 1) -> None:
        if amount:
            self[kind if kind in self or len(self) < _MAX_KINDS else "others"] += amount


@dataclass
class Rejections:
    """The number of conversations on which a template failed, with the first place and cause."""

    count: int = 0
    first: str = ""

    def add(self, place: str, cause: str) -> None:
        self.count += 1
        self.first = self.first or f"{place} ({' '.join(cause.split())[:200]})"


class Losses:
    """What has been left out of one file so far."""

    def __init__(self) -> None:
        self.by_template = Tally()  # characters that the chat template does not print
        self.unread = Tally()  # characters in fields that are not read
        self.not_text = Tally()  # images, padding tokens and the like
        self.simplified = Rejections()  # chats that the template accepts only in a simpler form
        self.rejected = Rejections()  # chats that it accepts in no form
        self.lone_replies = 0
        self.replacement_characters = 0  # U+FFFD in the file itself

    def add_part(self, kind: str, part: object) -> None:
        """Count a part of a message that is not text. `kind` is its `type`."""
        medium = next((each for each in _MEDIA if each in kind), None)
        self.not_text.add(medium or kind[:40])
        if not medium:
            self.unread.add("parts of other types", prose_length(part))

    def report(self, name: str) -> None:
        """Log a warning for each kind of loss in the file `name`."""
        for tally, heading in (
            (self.by_template, "the model's chat template leaves out {:,} characters"),
            (self.unread, "{:,} characters are not counted"),
            (self.not_text, "what is not text is left out, {:,} in all"),
        ):
            if total := tally.total():
                kinds = ", ".join(f"{kind}: {count:,}" for kind, count in (+tally).most_common())
                log.warning(f"{name}: {heading.format(total)} ({kinds})")
        for chats, heading in (
            (self.simplified, "the model's chat template takes {} only in a simpler form"),
            (self.rejected, "skipped {} that the model's chat template rejects"),
        ):
            if chats.count:
                amount = "1 conversation" if chats.count == 1 else f"{chats.count:,} conversations"
                log.warning(f"{name}: {heading.format(amount)}. The first is {chats.first}")
        if self.replacement_characters:
            log.warning(
                f"{name} holds U+FFFD, {self.replacement_characters:,} in all. "
                "Those characters were lost before the file was saved"
            )
        if self.lone_replies:
            log.warning(
                f"{name}: replies with no request are counted after an empty question, "
                f"{self.lone_replies:,} in all. "
                "Add the requests: a batch's input file, or llama-server's --log-prompts-dir"
            )
