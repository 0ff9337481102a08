"""`exec`: the command and the variables that run a model on this machine. It starts nothing."""

import contextlib
import logging
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.bridge import arguments, launch
from ggufkit.bridge.arguments import Command
from ggufkit.container.model import Model, open_model
from ggufkit.container.roles import TABLE
from ggufkit.errors import BridgeError, GgufkitError, UsageError
from ggufkit.experts.shape import experts_of
from ggufkit.measure.streaming import Streaming, choose_streaming
from ggufkit.ngram.paged import files_of, is_paged
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.units import as_argument, format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]  # to add to its environment; none if it needs no bridge
    stream: str  # cache, hints or off
    cache_bytes: int


def plan_launch(
    model: ModelPath | Model | None,
    command: str | Sequence[str] = (),
    *,
    stream: str = "auto",
    cache_gib: float | None = None,
    stats: bool = False,
    record: ModelPath | None = None,
) -> Launch:
    """`model=None` leaves the choice of models to the command. With no command, all that llama.cpp
    needs is in the variables."""
    command = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    words, needed = command, True
    if model is None:
        opened = _named_in(Command(words))
    else:
        files_of(opened := find_model(model))  # a missing table file is better reported from here
        words = _with_model(Command(words), opened) if words else []
        needed = is_paged(opened) or words == command  # which may name a paged model
    needed = needed or bool(record and opened and experts_of(opened))
    program = Command(words)
    choice = choose_streaming(opened, program, stream, cache_gib)

    variables: dict[str, str] = {}
    try:
        if needed or choice.mode != "off":
            launch.require_preloadable(words)  # first, as no compiler would help with that
            variables = launch.bridge_environment(
                stats=stats, record=record, stream=choice.mode,
                cache_bytes=choice.cache_bytes,
            )  # fmt: skip
    except BridgeError as error:
        if needed or stream != "auto" or cache_gib:
            raise
        log.warning("the experts do not fit, and cannot be streamed: %s", error)
        choice, variables = Streaming("off"), {}
        if opened and (unlazy := _read_whole_for_being_apart(opened)):
            log.warning(
                "llama.cpp will read %s at every start, as the table's shard alone is read "
                "lazily. `ggufkit merge` avoids that",
                format_size(unlazy),
            )
    if record and not variables:
        raise UsageError(
            "--record has no effect on a model with no experts and no paged table. Leave it out"
        )
    if stats and choice.mode == "off" and model and opened and not is_paged(opened):
        log.warning("--stats needs streamed experts or a paged table, and here is neither")

    settings = program.lacking(choice.settings)
    _explain(choice, arguments.as_flags(settings))
    words, more = program.adding(settings)
    return Launch(words, variables | more, choice.mode, choice.cache_bytes)


def _with_model(command: Command, model: Model) -> list[str]:
    if not (named := command.models()):
        return command.with_model(as_argument(model.path))
    if not any(Path(name).resolve() == model.path.resolve() for name in named):
        log.warning("the command names %s, so it is not given %s", named[-1], model.path)
    return list(command.words)


def _named_in(command: Command) -> Model | None:
    """Whatever is wrong with it is for the program or the bridge to say: -m need not even name a
    model."""
    with contextlib.suppress(GgufkitError, OSError):
        if (name := command.value(arguments.MODEL)) and Path(name).is_file():
            return open_model(Path(name))
    return None


def _read_whole_for_being_apart(model: Model) -> int:
    """On Linux, llama.cpp pre-faults each file that holds no lazy table. The bridge prevents it."""
    if sys.platform != "linux" or is_paged(model) or not (table := model.tensors.get(TABLE)):
        return 0
    return sum(tensor.nbytes for tensor in model.tensors.values() if tensor.path != table.path)


def _explain(choice: Streaming, flags: list[str]) -> None:
    ways = {
        "cache": f"stream through a cache of {format_size(choice.cache_bytes)}",
        "hints": "stream by hints to the page cache",
        "off": "are not streamed",
    }
    if choice.reason:
        log.info("the experts %s: %s", ways[choice.mode], choice.reason)
    if flags:
        log.info("for that, llama.cpp gets %s", shlex.join(flags))
