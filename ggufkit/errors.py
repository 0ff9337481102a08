"""The exceptions that a user can cause, and the findings that `verify` and `validate` report."""

from dataclasses import dataclass
from typing import Self


class GgufkitError(Exception):
    """The base of all failures that are not bugs.

    `cause` names the file and says what is wrong, and `remedy` says what to do about it. Each is
    one or more sentences, without the last full stop.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}" if self.remedy else self.cause

    def with_remedy(self, remedy: str) -> Self:
        """Replace the remedy, for a caller that knows a better one, and return this error."""
        self.remedy = remedy
        return self


class UsageError(GgufkitError):
    """The options contradict each other, or do not suit this model."""


class UnsupportedError(UsageError):
    """The model may be valid, but ggufkit's own NumPy runner cannot run it."""


class InputError(GgufkitError):
    """An input other than a model, such as a corpus, a profile or a server, cannot be used."""


class OutputError(GgufkitError):
    """The output cannot be written where it was asked for."""


class BridgeError(GgufkitError):
    """The library that `exec` preloads into llama.cpp cannot be built or preloaded."""


class ModelError(GgufkitError):
    """A model's files are damaged or incomplete. `rule` is the id of the matching `Finding`."""

    def __init__(self, rule: str, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.rule = rule


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a file. docs/gates.md lists the ids."""

    id: str
    message: str
    severity: str = "error"


def unused_option(option: str, lacking: str) -> UsageError:
    """Return the error for an option that has no effect unless `lacking` is given too."""
    return UsageError(
        f"{option} has no effect without {lacking}", f"Add that, or leave {option} out"
    )
