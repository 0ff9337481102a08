"""Count the content of a corpus file that never reaches the model, and warn about it."""

import logging
import re
from collections import Counter
from dataclasses import dataclass

# A string that is no prose: an id, a one-word name, a URL or a date.
_LABEL = re.compile(r"[\w.,:;/+=@?&%#~-]*|[\d\s.,:/+-]*", re.ASCII)
_MEDIA = ("image", "audio", "video", "file", "document")
_MAX_CATEGORIES = 12
log = logging.getLogger(__name__)


def prose_length(value: object) -> int:
    """Count the characters in the strings of a JSON value, leaving out ids, URLs and dates."""
    if isinstance(value, str):
        return 0 if _LABEL.fullmatch(value) else len(value)
    if isinstance(value, dict):
        return sum(map(prose_length, value.values()))
    return sum(map(prose_length, value)) if isinstance(value, list) else 0


class BoundedCounter(Counter[str]):
    """A counter that lumps new categories together as "others" once it has 12.

    Categories may be field names from a user's file, and a warning lists them all.
    """

    def add(self, category: str, amount: int = 1) -> None:
        if amount:
            has_room = category in self or len(self) < _MAX_CATEGORIES
            self[category if has_room else "others"] += amount


@dataclass
class TemplateFailures:
    """Counts the chats that a template failed on, and keeps the first failure for a warning."""

    count: int = 0
    first: str = ""  # its location and cause

    def add(self, location: str, cause: str) -> None:
        self.count += 1
        self.first = self.first or f"{location} ({' '.join(cause.split())[:200]})"


class Omissions:
    """Collects what is omitted while one corpus file is read, so that `report` can warn once."""

    def __init__(self) -> None:
        self.by_template = BoundedCounter()  # characters that the chat template does not print
        self.unread = BoundedCounter()  # characters in fields that are not read
        self.not_text = BoundedCounter()  # counts of images, padding tokens and the like
        self.simplified = TemplateFailures()  # chats that render only in a simpler form
        self.rejected = TemplateFailures()  # chats that render in no form
        self.lone_replies = 0  # replies that were logged without their request
        self.replacement_characters = 0  # U+FFFD in the file itself

    def add_part(self, part_type: str, part: object) -> None:
        """Count a content part of a message, such as an image, that is skipped as not text."""
        medium = next((each for each in _MEDIA if each in part_type), None)
        self.not_text.add(medium or part_type[:40])
        if not medium:
            self.unread.add("parts of other types", prose_length(part))

    def report(self, name: str) -> None:
        """Log a warning for each kind of omission from the file `name`."""
        for counts, heading in (
            (self.by_template, "the model's chat template leaves out {:,} characters"),
            (self.unread, "{:,} characters are not counted"),
            (self.not_text, "what is not text is left out, {:,} in all"),
        ):
            if total := counts.total():
                kinds = ", ".join(f"{kind}: {count:,}" for kind, count in (+counts).most_common())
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
