"""What calibrating needs of whatever runs a model, and the choice between the two that can."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from ggufkit.container.model import Model
from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.llamacpp.kinds import kind_of
from ggufkit.llamacpp.programs import Libraries, libraries_in, libraries_on_path
from ggufkit.quant.codec import Floats
from ggufkit.runner.engine import Engine
from ggufkit.runner.layer import State, Step
from ggufkit.runner.model import Runner, require_runnable
from ggufkit.runner.weights import Weights
from ggufkit.table.model import is_paged

log = logging.getLogger(__name__)


class Inference(Protocol):
    """Runs a model in stages. Stage n is block n, and stage `layers` is all after the blocks."""

    model: Model
    weights: Weights
    layers: int
    head: str  # the output matrix's name, without ".weight"
    identity: str  # Two that have the same one compute the same bits.

    @property
    def memory_per_token(self) -> int: ...

    def stage_of(self, name: str) -> int | None:
        """Return the stage that multiplies by a matrix, or None if none does."""

    def forward(self, stage: int, step: Step, state: State) -> State:
        """Run one stage, from the state that the one before it returned, or from {} at first."""

    def logits(self, hidden: Floats, weights: Weights | None = None) -> Floats:
        """Return the logits for one sequence of the last stage's "x"."""

    def require_all_used(self, block: int | None = None) -> None: ...


def choose_engine(model: Model, folder: Path | None, if_needed: bool = False) -> Libraries | None:
    """Return the llama.cpp that is to run a model, or None if the runner is.

    If the runner lacks the model, that is the one in `folder`, or else the one on the PATH. Unless
    `if_needed`, one in `folder` is also taken for a model that the runner has."""
    suits_engine = kind_of(model) == "model" and not is_paged(model)
    if folder and not if_needed and not suits_engine:
        cause = f"--engine runs only standard models that generate text, and {model.path} is none"
        raise UnsupportedError(cause, "Leave it out")
    try:
        if if_needed or not folder:
            require_runnable(model)
            return None
    except UnsupportedError as error:
        if not suits_engine:
            raise
        if not folder:
            if libraries := libraries_on_path():
                return libraries
            raise error.with_remedy("Give --engine DIR, with a llama.cpp that runs it") from None
    return libraries_in(folder)


def open_inference(model: Model, engine: Libraries | None, sequences: Iterable[Array]) -> Inference:
    """Return an `Inference` for these batches of token ids, each [sequence, token]."""
    if not engine:
        return Runner(model)
    found = Engine(model, engine, sequences)
    log.info("the llama.cpp in %s runs the model, on %s", engine.folder, found.library.device_name)
    return found
