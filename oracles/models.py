"""Real models from Hugging Face, converted by llama.cpp's own converter."""

import os
import shutil
import sys
from pathlib import Path

from oracles import CACHE, REPOSITORY, llama_cpp, random_models, run

HUB_NAMES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_FOR_BENCHMARKS = {"smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
BASES = {"smollm2": "HuggingFaceTB/SmolLM2-135M"}
_TORCH_PACKAGES = ("torch==2.13.0", "transformers==5.27.*", "sentencepiece", "protobuf")
# Only what the converter reads, file by file: a mirror may lack the other files, and the listing
# that snapshot_download needs.
_DOWNLOAD = r"""
import re, sys, huggingface_hub as hub
needed = re.compile(
    r"(1_Pooling/)?\w*(config|token|vocab|modules)\w*\.json|merges\.txt|model.*\.safetensors.*"
)
for file in hub.model_info(sys.argv[1]).siblings:
    if needed.fullmatch(file.rfilename):
        hub.hf_hub_download(sys.argv[1], file.rfilename, local_dir=sys.argv[2])
"""
# GPT-2's checkpoint predates the names that the converter wants, and holds attention masks.
_MODERNISE_GPT2 = r"""
import os, sys
from safetensors.numpy import load_file, save_file
path = os.path.join(sys.argv[1], "model.safetensors")
kept = {f"transformer.{n}": t for n, t in load_file(path).items() if not n.endswith(".attn.bias")}
os.remove(path)
save_file(kept, path, {"format": "pt"})
"""


def torch_python(name: str = "torch", *packages: str) -> Path:
    """An interpreter with torch and transformers, which need an older `tokenizers` than ours.
    One that has more `packages` needs a name of its own."""
    folder = CACHE / name
    if not (folder / "ready").exists():
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin" / "python", "-m", "pip", "install", *_TORCH_PACKAGES, *packages)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def gguf(name: str) -> Path:
    """The model as an F16 GGUF file."""
    return gpt2() if name == "gpt2" else _converted(name, (HUB_NAMES | _FOR_BENCHMARKS)[name])


def base_of(name: str) -> Path:
    """The model that this one was tuned from: the same shapes, and slightly other weights."""
    return _converted(f"{name}-base", BASES[name])


def projector() -> Path:
    """The vision half of a real model, as an F16 mmproj file."""
    return _converted("mmproj", "HuggingFaceTB/SmolVLM-256M-Instruct", "--mmproj")


def gpt2() -> Path:
    """A model whose tied embeddings are unusually sensitive, and that the runner lacks."""
    return _converted("gpt2", "openai-community/gpt2", preparation=_MODERNISE_GPT2)


def embedder() -> Path:
    """A small BERT with mean pooling, as an F16 GGUF file."""
    return _converted("minilm", "sentence-transformers/all-MiniLM-L6-v2")


def download(hub_name: str, folder: Path) -> Path:
    """A model's Hugging Face checkpoint."""
    run(torch_python(), "-c", _DOWNLOAD, hub_name, folder)
    return folder


def _converted(name: str, hub_name: str, *options: str, preparation: str = "") -> Path:
    path = CACHE / f"{name}-f16.gguf"
    if not path.exists():
        checkpoint, unfinished = download(hub_name, CACHE / name), path.with_suffix(".part")
        if preparation:
            run(torch_python(), "-c", preparation, checkpoint)
        run(torch_python(), llama_cpp.source() / "convert_hf_to_gguf.py", checkpoint, *options,
            "--outtype", "f16", "--outfile", unfinished)  # fmt: skip
        unfinished.rename(path)
        shutil.rmtree(checkpoint)
    return path


def quantized(name: str, kind: str) -> Path:
    """From llama-quantize. `kind` may be BF16."""
    path = CACHE / f"{name}-{kind.lower()}.gguf"
    if not path.exists():
        run(llama_cpp.tool("quantize"), gguf(name), path.with_suffix(".part"), kind)
        path.with_suffix(".part").rename(path)
    return path


def tiny() -> Path:
    """A folder with NAME.gguf for each architecture of the runner. Those of tiny_models.py also
    have NAME.npz, with tokens and transformers' logits."""
    folder = CACHE / "tiny"
    if not (folder / "qwen4exp.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        run(torch_python(), "-m", "oracles.tiny_models", folder, cwd=REPOSITORY)
    edited = Path(random_models.__file__).stat().st_mtime
    for name in random_models.ARCHITECTURES:
        path = folder / f"{name}.gguf"
        if not path.exists() or path.stat().st_mtime < edited:
            unfinished = path.with_suffix(f".{os.getpid()}.part")
            random_models.write(random_models.RECIPES[name](), unfinished).rename(path)
    return folder


def imatrix(name: str) -> Path:
    """From llama-imatrix, on the first 4,096 tokens of the fixtures' calibration text."""
    path = CACHE / f"{name}.imatrix.gguf"
    if not path.exists():
        text = REPOSITORY / "fixtures" / "calibration.txt"
        model = REPOSITORY / "fixtures" / "tiny-qwen4exp.gguf" if name == "fixture" else gguf(name)
        run(llama_cpp.tool("imatrix"), "-m", model, "-f", text, "-c", 512, "--chunks", 8,
            "-o", path)  # fmt: skip
    return path


if __name__ == "__main__":
    for each in HUB_NAMES:
        print(gguf(each))
