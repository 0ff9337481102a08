"""llama.cpp's one `llama` program, linked from its own source and the parts that are built."""

from pathlib import Path

from oracles import llama_cpp, run

_UNBUILT = ("cli", "bench", "batched_bench", "fit_params", "download")
_BUILT = ("server", "completion", "quantize", "perplexity")


def one_program(folder: Path, static: bool) -> Path:
    """With `static`, ggml's code is in the stripped program itself, as the installer has it."""
    source, built = llama_cpp.SOURCE, llama_cpp.tool("server").parent
    folder.mkdir()
    (folder / "unbuilt.cpp").write_text(
        "const char *LICENSES[] = {nullptr};\n"
        + "".join(f"int llama_{name}(int, char **) {{ return 1; }}\n" for name in _UNBUILT)
    )
    objects = (built.parent / "ggml/src/CMakeFiles/ggml-base.dir").rglob("*.o") if static else ()
    run("c++", "-std=c++17", "-s", "-fopenmp", source / "app/llama.cpp", folder / "unbuilt.cpp",
        *objects, *(f"-I{source / each}" for each in ("include", "ggml/include", "common")),
        f"-L{built}", f"-Wl,-rpath,{built}", *(f"-lllama-{name}-impl" for name in _BUILT),
        "-lllama-common", "-lllama", "-o", folder / "llama")  # fmt: skip
    return folder.absolute() / "llama"
