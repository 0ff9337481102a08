"""Where a long text can be cut, so that its pieces give the tokens that the whole would."""

import functools
import operator
import re

from ggufkit.text.vocabulary import SPACE, Vocabulary

# Every pre-tokenizer ends a word here: after a letter or digit, and before white space or a
# Chinese comma or full stop.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n\uff0c\u3002])", re.DOTALL)


class Continued(str):
    """A piece of text that does not start its document, and so gets no space put before it."""


class Seams:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._has_words = vocabulary.family not in ("llama", "gemma4")

    def last_in(self, text: str) -> int:
        """The length of the longest piece that can be cut off. With no seam, that is all of it."""
        end = len(text)
        while end := self._candidate_before(text, end):
            joined = text[end - 1 : end + 1].replace(" ", SPACE) in self._joined
            # What follows a special token may gain a space, or lose some.
            if not joined and not text.endswith(self._specials, 0, end):
                return end
        return len(text)

    def _candidate_before(self, text: str, end: int) -> int:
        if self._has_words:
            match = _LAST_WORD_END.match(text, 0, end)
            return match.end() if match else 0
        end -= 1
        while end > 0 and text[end - 1].isspace():  # a special token may swallow it
            end -= 1
        return max(end, 0)

    @functools.cached_property
    def _specials(self) -> tuple[str, ...]:
        return tuple(self._vocabulary.specials)

    @functools.cached_property
    def _joined(self) -> set[str]:
        """The pairs of characters that stand side by side in a token that could span a cut."""
        tokens = self._specials if self._has_words else self._vocabulary.tokens
        spelt = (token.replace(" ", SPACE) for token in tokens)
        return {pair for token in spelt for pair in map(operator.add, token, token[1:])}
