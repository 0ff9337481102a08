"""Which files a plan can be made for: those that llama-server runs as its model."""

import logging
import shlex

from ggufkit.container.model import Outline
from ggufkit.container.uses import use_of
from ggufkit.errors import UsageError

log = logging.getLogger(__name__)


def obstacle_to_planning(model: Outline) -> str | None:
    if (use := use_of(model)).served:
        return None
    return f"{model.path} is {use.noun}, and plans are only for a model that llama-server runs"


def require_plannable(model: Outline, way_out: str = "") -> None:
    """Refuse what has no plan, and say where a plan must be read with care."""
    use = use_of(model)
    if cause := obstacle_to_planning(model):
        line = f". It is used so: {shlex.join(use.command(model.path))}" * bool(use.template)
        raise UsageError(f"{cause}. {way_out or 'Name such a model'}{line}")
    if use.mode:
        log.info(
            "%s is %s, which takes whole texts at once. The forecast is for a single token",
            *(model.path, use.noun),
        )
    if use.fork_types:
        log.warning(
            "%s holds %s, which stock llama.cpp does not know. Its launch lines need the fork "
            "that wrote it",
            *(model.path, " and ".join(use.fork_types)),
        )
