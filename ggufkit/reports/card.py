"""The parts of a Hugging Face model card that come from a release's keys and manifests.

The card is published, and every string in those files is untrusted. So a string either matches a
strict pattern, or is escaped, or is left out.
"""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ggufkit.container.metadata import Metadata, value_or
from ggufkit.container.model import Model, stem_of
from ggufkit.llamacpp.kinds import intended_use, is_rotated, kind_of
from ggufkit.quant.imatrix import CHUNK_TOKENS, KEYS_PREFIX
from ggufkit.store.locate import projector_for
from ggufkit.store.manifest import GPTQ_KEY, IMATRIX_KEY, manifest_of
from ggufkit.table.model import is_paged
from ggufkit.units import as_argument, format_size, printable

_MARKUP = re.compile(r"[`|<>&\\]")  # Not every renderer keeps these inside a code span.
_WORD = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,95}"
_ON_HUB = r"https://(?:huggingface|hf)\.co/"
# The keys that name a model's own repository, and what comes before ORG/REPO in each.
# `general.base_model.*` is not among them, since it usually names the parent of a fine-tune.
_REPOSITORY_KEYS = {
    "general.source.repo_url": _ON_HUB,
    "general.repo_url": _ON_HUB,
    "general.source.huggingface.repository": "",
}
# The hub refuses a card whose fields have other forms.
_LICENSE_FIELDS = {
    "license": r"[a-z0-9][a-z0-9.-]*",
    "license_name": r"[a-z0-9][a-z0-9.-]*",
    "license_link": r"https://[\w.-]+/[\w./%-]*",
}
_LANGUAGE = r"[a-z]{2,3}|code|multilingual"
_TAG = r"(?!(transformers|transformers\.js|safetensors|onnx|pytorch)$)[A-Za-z0-9][\w .:+-]{0,63}"
# For each kind of file, the hub's pipeline tags that a model's tags may name. The last is usual.
_PIPELINES = {
    "model": ("image-text-to-text", "text-to-speech", "translation", "text-generation"),
    "embedder": ("sentence-similarity", "feature-extraction"),
    "reranker": ("text-ranking",),
}
# The options in a manifest that the card tells of. It gives the values only of those with {}.
_OPTIONS = {
    "type": "type {}",
    "pure": "one type for all matrices",
    "size": "a budget of {}",
    "bpw": "a budget of {} bits per weight",
    "vram_gib": "for {} GiB of VRAM",
    "ram_gib": "for {} GiB of RAM",
    "types_from": "the types of another model",
    "tensor_type": "types by rule for some tensors",
    "tensor_type_file": "types by rule for some tensors",
    "token_embedding_type": "embeddings as {}",
    "output_tensor_type": "the output matrix as {}",
    "table_type": "the n-gram table as {}",
    "rotate": "rotated",
    "set": "edited keys",
}
_ROTATED = (
    "Hadamard-rotated weights need a recent llama.cpp, one that reads the `prism.hadamard` keys. "
    "These files have them: {}."
)
log = logging.getLogger(__name__)


def escape_name(path: object) -> str:
    """Escape a file name so that no Markdown renderer treats any of it as markup."""
    name = printable(path)
    if not _MARKUP.search(name):
        return f"`{name}`"
    return re.sub(r"[^\w .-]|_", lambda match: f"&#{ord(match[0])};", name)


def whole_card(original: Model, outputs: Mapping[str, Model], quality: str) -> str:
    """Return a README.md around the Markdown `quality`. `outputs` has the models by file name."""
    from huggingface_hub import ModelCardData

    # Only what all outputs still say is used, so that no removed value is published again.
    first, *others = [each.metadata for each in outputs.values()] or [{}]
    keys = {key: value for key, value in first.items() if all(m.get(key) == value for m in others)}
    fields = _front_matter(keys, kind_of(original))
    name, origin = escape_name(stem_of(original.path)), ""
    if not original.path.suffix:  # Ollama names its files by their digests.
        name = escape_name(value_or(keys, "general.name", original.path.name))
    if base := _base_model(original, keys):
        fields = {"base_model": base, "base_model_relation": "quantized", **fields}
        name = escape_name(base.partition("/")[2])
        origin = f"GGUF files of [{escape_name(base)}](https://huggingface.co/{base})."
    else:
        log.warning(
            "the files do not say which repository the original came from, so the card names no "
            "base model. Add `base_model: ORG/REPO` and `base_model_relation: quantized` to its top"
        )
    parts = [f"---\n{ModelCardData(**fields).to_yaml()}\n---", f"# {name} GGUF", origin]
    parts += ["## Size and quality", quality.strip()]
    if commands := "\n".join(filter(None, (_command(*each) for each in outputs.items()))):
        intro = "Download one model, with all of its files, and give it to llama.cpp:"
        parts += ["## How to run it", intro, f"```sh\n{commands}\n```"]
    if rotated := [escape_name(file) for file, model in outputs.items() if is_rotated(model)]:
        parts.append(_ROTATED.format(", ".join(rotated)))
    if made := [f"- {escape_name(file)}: {_origin(model)}." for file, model in outputs.items()]:
        parts += ["## How it was made", "\n".join(made)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _base_model(original: Model, kept: Metadata) -> str | None:
    """Return the ORG/REPO that the original came from, by its keys or its place in the cache."""
    for key, prefix in _REPOSITORY_KEYS.items():
        value = value_or(original.metadata, key, "")
        if match := re.fullmatch(f"{prefix}({_WORD}/{_WORD})/?", value):
            return match[1] if kept.get(key) == original.metadata[key] else None
    folder = f"/models--({_WORD}?)--({_WORD})/(?:snapshots|blobs)/"
    match = re.search(folder, original.path.resolve().as_posix())
    return f"{match[1]}/{match[2]}" if match else None


def _front_matter(keys: Metadata, kind: str) -> dict[str, Any]:
    def matching(pattern: str, values: Sequence[object]) -> list[str]:
        return [v for v in values if isinstance(v, str) and re.fullmatch(pattern, v, re.ASCII)]

    fields: dict[str, Any] = {}
    for name, pattern in _LICENSE_FIELDS.items():
        value = value_or(keys, f"general.{name.replace('_', '.')}", "")
        if found := matching(pattern, [value, value.lower()]):
            fields[name] = found[0]
    if "license" not in fields:
        log.warning("general.license names no licence. Add `license: NAME` to the card's top")
    fields["language"] = matching(_LANGUAGE, value_or(keys, "general.languages", [])) or None
    fields["tags"] = tags = ["gguf", *matching(_TAG, value_or(keys, "general.tags", []))]
    if pipelines := _PIPELINES.get(kind):
        fields["pipeline_tag"] = next((each for each in pipelines if each in tags), pipelines[-1])
    return fields


def _command(file: str, model: Model) -> str:
    argv = intended_use(model).command(Path(file), bridged=is_paged(model))
    if projector := projector_for(model):
        argv += ["--mmproj", as_argument(Path(file).with_name(projector.path.name))]
    return printable(shlex.join(argv))


def _origin(model: Model) -> str:
    """Say how a model was made, by the lossy steps in its manifest, and by its keys."""
    chunks = value_or(model.metadata, f"{KEYS_PREFIX}.chunks_count", 0)
    manifest, calibrated, sentences = manifest_of(model), False, []
    for step in manifest.steps if manifest else ():
        if not step.get("exact") and isinstance(options := step.get("options"), dict):
            details, calibrated = ", ".join(_details(options)), "calibrate" in options
            sentences.append(f"ggufkit {_shown(step.get('tool'))}, {details}".strip(", "))
    if not sentences:
        sentences.append("repacked exactly by ggufkit" if manifest else "no manifest tells how")
    if GPTQ_KEY in model.metadata:
        tokens = f" on {chunks * CHUNK_TOKENS:,} tokens" if calibrated and chunks > 1 else ""
        sentences.append(f"rounded by GPTQ{tokens}")
    elif IMATRIX_KEY in model.metadata:
        sentences.append("with an imatrix" + (f" of {chunks:,} chunks of text" if chunks else ""))
    return "; ".join(sentences)


def _details(options: Mapping[str, Any]) -> Iterator[str]:
    for name, phrase in _OPTIONS.items():
        if value := options.get(name):
            is_size = name == "size" and isinstance(value, int) and value < 1 << 63
            yield phrase.format(format_size(value) if is_size else _shown(value))
    if isinstance(texts := options.get("calibrate"), list):
        names = {"ggufkit's text" if each == "auto" else "the publisher's text" for each in texts}
        yield f"calibrated on {' and '.join(sorted(names))}"


def _shown(value: object) -> str:
    """Return a number, a word or a list of them as Markdown. Anything else becomes "?"."""
    if isinstance(value, list):
        return " + ".join(_shown(str(each)) for each in value)
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    return f"`{value}`" if re.fullmatch(_WORD, str(value)) else "?"
