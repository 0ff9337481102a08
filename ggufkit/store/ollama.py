"""Find a model in Ollama's store, and give the commands that put a GGUF file there.

The store is a folder. `manifests/HOST/NAMESPACE/MODEL/TAG` is a JSON file that lists a model's
layers, and each layer is a file in `blobs/` that is named after its digest.
"""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ggufkit.container.model import stem_of
from ggufkit.errors import InputError, UsageError
from ggufkit.units import as_argument

SCHEME = "ollama://"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service on Linux
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"  # where a name has none
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_LONGEST_NAME = 80
log = logging.getLogger(__name__)


class StoredModel(NamedTuple):
    name: str  # a file stem for outputs, such as qwen3-8b
    path: Path
    projector: Path | None


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern="^sha256[:-][0-9a-f]{64}$")]


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


def is_ollama_address(name: object) -> bool:
    return isinstance(name, str) and name.startswith(SCHEME)


def stored_model(address: str) -> StoredModel:
    """Return the files of `ollama://[[HOST/]NAMESPACE/]MODEL[:TAG]`. No server is needed."""
    name = address.removeprefix(SCHEME)
    if not (match := _NAME.fullmatch(name)):
        raise UsageError(f"{address} names no model", "Take a name from `ollama list`")
    parts = match[1] or _HOST, match[2] or _NAMESPACE, match[3], match[4] or _TAG
    store, manifest = _find_manifest(name, "/".join(parts))
    remedy = f"Get it again: ollama pull {name}"
    try:
        layers = msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers or []
    except msgspec.DecodeError as error:
        raise InputError(f"{manifest} is damaged: {error}", remedy) from None
    blobs: dict[str, list[Path]] = {}
    for layer in layers:
        kind = layer.media_type.rpartition(".")[2]
        blobs.setdefault(kind, []).append(store / "blobs" / layer.digest.replace(":", "-"))
    models, projectors = blobs.get("model", []), blobs.get("projector", [])
    other_source = "Name the repository that it was made from, as hf://ORG/REPO"
    if "tensor" in blobs:
        raise InputError(f"{address} is stored as safetensors, not as GGUF", other_source)
    if not models:
        raise InputError(f"{address} is a cloud model, whose weights are not here", other_source)
    if len(models) > 1 or len(projectors) > 1:
        raise InputError(f"{address} holds several models or projectors", other_source)
    if "adapter" in blobs:
        cause = f"{address} has a LoRA adapter, which the output would lose"
        raise InputError(cause, f"For the model without it, name {models[0]}")
    for blob in (*models, *projectors):
        if not blob.is_file():
            raise InputError(f"{address} lacks its file {blob}", remedy)
    if blobs.keys() & {"template", "system", "params", "messages"}:
        message = "Ollama keeps the template, system prompt and parameters of %s outside its GGUF"
        log.warning(f"{message}. To carry them over, see `ollama show --modelfile %s`", name, name)
    stem = "-".join(filter(None, (match[3], match[4]))).removesuffix(f"-{_TAG}")
    return StoredModel(stem, models[0], projectors[0] if projectors else None)


def _find_manifest(name: str, full_name: str) -> tuple[Path, Path]:
    """Return the store that has a model, and its manifest. As in Ollama, case does not matter."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen)] if chosen else [Path.home() / ".ollama" / "models", SERVICE_STORE]
    present = []
    for store in stores:
        try:
            manifests = sorted((store / "manifests").glob("*/*/*/*"))
            os.listdir(store)  # `glob` is silent about a folder that it may not read.
        except FileNotFoundError:
            continue
        except PermissionError:
            remedy = "Join the group that owns it, or set OLLAMA_MODELS to another store"
            raise InputError(f"{name} may be in {store}, which you may not read", remedy) from None
        for manifest in manifests:
            host, namespace, model, tag = manifest.parts[-4:]
            if f"{host}/{namespace}/{model}/{tag}".lower() == full_name.lower():
                return store, manifest
            prefix = f"{host}/{namespace}/".removeprefix(f"{_HOST}/").removeprefix(f"{_NAMESPACE}/")
            present.append(f"{prefix}{model}:{tag}")
    raise InputError(
        f"{name} is not in {' or '.join(map(str, stores))}. "
        f"The models there: {', '.join(present) or 'none'}",
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to the folder that Ollama uses",
    )


def ollama_commands(
    model: Path, ctx: int | None = None, modelfile: Path | None = None, embedder: bool = False
) -> list[list[str]]:
    """Return the three commands that write a model's Modelfile, import the model and run it.

    By default the Modelfile lies beside the model. Ollama's name for it comes from the file's name.
    """
    modelfile = modelfile or model.with_name(f"{stem_of(model)}.Modelfile")
    name = re.sub(r"[^a-z0-9_.]+", "-", stem_of(model).lower())
    name = name.strip("-.")[-_LONGEST_NAME:].lstrip("-.") or "model"  # The end tells quants apart.
    export = ["ggufkit", "export", as_argument(model), "--format", "modelfile"]
    export += ["--ctx", str(ctx)] if ctx else []
    export += ["-o", as_argument(modelfile), *(["--force"] if modelfile.exists() else [])]
    create = ["ollama", "create", name, "-f", as_argument(modelfile)]
    return [export, create, ["ollama", "run", name, *(["Some text"] if embedder else [])]]
