"""The sizes of llama.cpp's contexts, and the keys of the tiny models that its own tests make."""

import functools
import re
import tempfile
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from ggufkit.container.header import encode_header
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from oracles import llama_cpp, run

_SIZE = re.compile(
    r"^(?:llama_kv_cache|llama_memory_recurrent|llama_dsv4_comp_state):(?: .*,)? "
    r"size = +([\d.]+) MiB",
    re.MULTILINE,
)
ROUNDING = 0.005 * 2**20  # of each size in the log


def _build(compiler: str, code: Path, program: Path, *more: object) -> Path:
    source, libraries = llama_cpp.source(), llama_cpp.tool("quantize").parent
    if not program.exists() or program.stat().st_mtime < code.stat().st_mtime:
        folders = ("include", "ggml/include", "common", "vendor", "src")
        run(compiler, code, "-o", program, *(f"-I{source / each}" for each in folders),
            f"-L{libraries}", f"-Wl,-rpath,{libraries}", *more, "-lllama", "-lggml",
            "-lggml-base")  # fmt: skip
    return program


@functools.cache
def headers() -> dict[str, Path]:
    """Files of keys alone, by names such as `llama-dense` and `llama-moe`."""
    folder = llama_cpp.source() / "tiny-headers"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            code, made = folder.parent / "tests" / "test-llama-archs.cpp", Path(scratch, "made")
            maker = _build("c++", code, Path(scratch, "maker"), "-std=c++17", "-lllama-common")
            made.mkdir()
            run(maker, "--seed", 0, "--out", made)
            for path in made.iterdir():
                path.write_bytes(encode_header(open_model(path).metadata, []))
            made.rename(folder)
    return {path.stem: path for path in sorted(folder.iterdir())}


def _logs(models: Sequence[Path], tokens: int, sequences: int, fill: int) -> list[str]:
    program = _build("cc", Path(__file__).with_suffix(".c"), llama_cpp.BIN / "contexts")
    return run(program, tokens, sequences, fill, *models).split("\nnext model: ")[1:]


def allocations(models: Sequence[Path], tokens: int, sequences: int) -> list[list[float]]:
    """For each model, the bytes of every cache and set of states that the log names."""
    logs = _logs(models, tokens, sequences, 0)
    for number, log in enumerate(logs):
        if "llama_dsv4_comp_state" in log:  # whose size is logged as 0 unless it is allocated
            (logs[number],) = _logs([models[number]], tokens, sequences, 1)
    return [[float(size) * 2**20 for size in _SIZE.findall(log)] for log in logs]


def checkpoint(model: Path, tokens: int) -> int:
    """The bytes that llama-server would save of a sequence of this length."""
    (log,) = _logs([model], tokens, 1, tokens)
    return int(re.findall(r"checkpoint: (\d+) bytes", log)[0])


def variant(
    base: str, path: Path, changes: dict[str, object], architecture: str = "", blocks: int = 0
) -> Path:
    """One of `headers()` with other keys under the architecture's name, of which None removes one.
    With more blocks, each list that has an item for every block is repeated."""
    model = open_model(headers()[base])
    before, old = model.parameters.integer("block_count"), f"{model.architecture}."
    architecture, blocks = architecture or model.architecture, blocks or before
    keys = {}
    for key, value in model.metadata.items():
        if key.startswith(old) and value.kind is Kind.ARRAY and value.count == before:
            value = Value.array(value.item_kind, islice(cycle(value.decode()), blocks))
        keys[key.replace(old, f"{architecture}.", 1)] = value
    keys["general.architecture"] = text(architecture)
    for key, item in {"block_count": blocks, **changes}.items():
        keys[f"{architecture}.{key}"] = item if item is None else _value(item)
    path.write_bytes(encode_header({k: v for k, v in keys.items() if v is not None}, []))
    return path


def _value(item: object) -> Value:
    kinds = {bool: Kind.BOOL, int: Kind.U32, float: Kind.F32}
    if isinstance(item, list):
        return Value.array(kinds[type(item[0])], item)
    return Value.of(kinds[type(item)], item)
