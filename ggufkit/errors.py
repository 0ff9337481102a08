"""Every failure that a user can cause. A message names the file, the cause and the way out."""


class GgufkitError(Exception):
    """The base of all failures that are not bugs."""


class UsageError(GgufkitError):
    """The options contradict each other, or do not suit this model."""


class InputError(GgufkitError):
    """A corpus, profile, layout or other side input cannot be used."""


class OutputError(GgufkitError):
    """The output cannot be written where it was asked for."""


class ModelError(GgufkitError):
    """A model's files are damaged or incomplete. `rule` is the id that the gates report."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


class BridgeError(GgufkitError):
    """The bridge cannot be built, or cannot be preloaded into this program."""


class UnsupportedError(UsageError):
    """The model may be sound, but the reference runner cannot run it."""


def unused(option: str, lacking: str) -> UsageError:
    """Every option takes effect, or is refused with this."""
    return UsageError(f"{option} has no effect without {lacking}. Add that, or leave {option} out")
