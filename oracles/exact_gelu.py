"""llama.cpp without its f16 table for GELU: see exact_gelu.c."""

import functools
from pathlib import Path

from oracles import llama_cpp, run


@functools.cache
def launcher() -> tuple[str, ...]:
    """For the `launcher` of `llama_cpp.logits`."""
    folder, headers = llama_cpp.probe().parent, llama_cpp.source() / "ggml" / "include"
    library = folder / "exact_gelu.so"
    run("cc", "-O2", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-o", library,
        f"-I{headers}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lggml-base")  # fmt: skip
    return "env", f"LD_PRELOAD={library}"
