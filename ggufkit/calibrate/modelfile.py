"""Write the Modelfile with which `ollama create` imports a GGUF file."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ggufkit import shell
from ggufkit.container.model import Model, stem_of
from ggufkit.errors import InputError, UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import KINDS, kind_of
from ggufkit.llamacpp.targets import load_target, obstacles, unknown_names
from ggufkit.table.model import is_paged
from ggufkit.text.go_template import go_template
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import as_argument

# For these architectures Ollama builds the prompts itself, with tools and thinking.
_RENDERED_BY_OLLAMA = ("gemma4", "nemotron_h", "nemotron_h_moe")
# A projector makes Ollama use its llama.cpp, which lacks these architectures.
_WITHOUT_PROJECTOR = ("gemma4", "qwen35", "qwen35moe")
_SAMPLING = {  # the keys under general.sampling, and Ollama's names for them
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
log = logging.getLogger(__name__)


def modelfile_lines(
    model: Model, projector: Model | None, path: Path, ctx: int | None, job: Job
) -> Iterator[str]:
    """Yield the lines of a Modelfile that will lie at `path`, or raise if Ollama cannot use it."""
    _require_loadable(model)
    yield _from_line(model.path, path)
    if projector and model.architecture in _WITHOUT_PROJECTOR:
        log.warning("Ollama cannot load this model with %s, so it takes text only", projector.path)
    elif projector:
        yield _from_line(projector.path, path)
    if ctx:
        if ctx > (trained := model.parameters.integer("context_length", ctx)):
            log.warning(
                "Ollama will cut --ctx to the %d tokens that the model was made for", trained
            )
        yield f"PARAMETER num_ctx {ctx}"
    sampling = model.keys.under("general.sampling")
    for key, name in _SAMPLING.items():
        if key in sampling:
            read = sampling.integer if key in ("top_k", "penalty_last_n") else sampling.number
            yield f"PARAMETER {name} {read(key):.7g}"
    if kind_of(model) == "model" and model.architecture not in _RENDERED_BY_OLLAMA:
        yield from _chat_lines(model, job)


def _require_loadable(model: Model) -> None:
    target, path = load_target("ollama"), as_argument(model.path)
    if (kind := kind_of(model)) not in ("model", "embedder"):
        cause = f"{model.path} is {KINDS[kind]}, which Ollama does not run"
        raise UsageError(cause, "Name a model that writes or embeds text")
    if is_paged(model):
        run = shell.join(["ggufkit", "exec", "--", "llama-server", "-m", path])
        raise UsageError(f"{model.path} is paged, which Ollama cannot load", f"Run it so: {run}")
    for _, message in unknown_names(target, model):
        raise UsageError(message)
    for _, message in obstacles(target, model, paged=False):
        output = as_argument(model.path.with_name(f"{stem_of(model.path)}-ollama.gguf"))
        repack = shell.join(["ggufkit", "repack", path, "--target", "ollama", "-o", output])
        raise UsageError(message.partition(". ")[0], f"Export the output of this: {repack}")


def _from_line(file: Path, modelfile: Path) -> str:
    """Return the line that names a file, by a path that starts at the Modelfile's folder."""
    remedy = "Put the Modelfile beside the model, and give the model a plain name"
    try:
        relative = Path(os.path.relpath(file, modelfile.parent)).as_posix()
    except ValueError:  # Windows has no relative path to another drive.
        raise UsageError(f"{modelfile} is on another drive than {file}", remedy) from None
    if not relative.isprintable() or relative.endswith(" "):
        raise UsageError(f"Ollama cannot read the path {relative!r} in a Modelfile", remedy)
    return f"FROM ./{relative}"


def _chat_lines(model: Model, job: Job) -> Iterator[str]:
    if not any(key.startswith("tokenizer.chat_template") for key in model.metadata):
        message = "%s has no chat template, so in Ollama it only continues text"
        log.warning(f"{message}. For a chat model, add a TEMPLATE to the Modelfile", model.path)
        return
    try:
        template, stop = go_template(Tokenizer(model), job)
    except InputError as error:
        raise error.with_remedy(
            "Write a Modelfile with a FROM line for this file, and the TEMPLATE of this model in "
            "Ollama's library, or run it in llama-server or LM Studio, which read Jinja"
        ) from None
    if stop and stop.isprintable() and '"' not in stop:
        yield f'PARAMETER stop "{stop}"'
    yield f'TEMPLATE """{template}"""'
