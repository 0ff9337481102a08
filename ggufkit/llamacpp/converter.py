"""Find and run llama.cpp's convert_hf_to_gguf.py, so that it runs no code from the model's files.

For some architectures the converter tells transformers to trust a repository's Python code. So it
gets a folder that has only data, whose JSON files name no such code, and a hub that is offline
and has an empty cache.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ggufkit import system
from ggufkit.container.atomic import require_room
from ggufkit.errors import InputError, UsageError
from ggufkit.job import progress

SCRIPT = "convert_hf_to_gguf.py"
_CLONE = "git clone --depth 1 https://github.com/ggml-org/llama.cpp ~/llama.cpp"
_INSTALL = "For the packages that it needs, run this in ggufkit's folder: pip install '.[convert]'"


def find_script(given: str | os.PathLike[str] | None) -> Path:
    """Return the converter that --converter names, or else the first one in the usual places.

    The current folder is not searched, since it may be the model's repository.
    """
    if given:
        script = Path(given, SCRIPT) if Path(given).is_dir() else Path(given)
        if not script.is_file():
            raise UsageError(f"{script} does not exist", f"Give --converter llama.cpp's {SCRIPT}")
        return script.resolve()
    folders = [Path(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    for program in filter(None, map(shutil.which, ("llama-server", "llama"))):
        folders += Path(program).resolve().parents[:4]  # such as llama.cpp/build/bin/Release
    for folder in (*folders, Path.home() / "llama.cpp"):
        if os.path.isfile(folder / SCRIPT):
            return (folder / SCRIPT).resolve()
    raise UsageError(
        f"safetensors need llama.cpp's {SCRIPT}, which is not on the PATH or in ~/llama.cpp",
        f"Name it with --converter, or get it with `{_CLONE}`. {_INSTALL}",
    )


@dataclass(frozen=True)
class Converter:
    """The converter, a Python that can run it, and the model classes that it knows."""

    script: Path
    python: str
    models: frozenset[str]
    projectors: frozenset[str]

    @classmethod
    def probe(cls, script: Path) -> Self:
        """Try this Python, one in llama.cpp's folder and those on the PATH, until one runs it."""
        own = os.pathsep.join(map(str, script.parent.glob("*venv/*/")))
        others = shutil.which("python", path=own), shutil.which("python3"), shutil.which("python")
        failures = []
        for python in dict.fromkeys(filter(None, (sys.executable, *others))):
            done = subprocess.run(
                [python, script, "--print-supported-models"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if not done.returncode:
                text, _, multimodal = done.stderr.partition("MMPROJ")
                names = (re.findall(r"- (\S+)$", part, re.M) for part in (text, multimodal))
                return cls(script, python, *map(frozenset, names))
            failures.append(_last_line(done.stderr))
        raise UsageError(f"{script} does not start ({failures[0]})", _INSTALL)

    def has_projector(self, config: Mapping[str, Any], origin: str) -> bool:
        """Tell whether a config.json is of a multimodal model. Raise if its class is unknown."""
        parts = [config, *(part for part in config.values() if isinstance(part, dict))]
        names = [str(name) for part in parts for name in part.get("architectures") or ()]
        if names and self.models.isdisjoint(names):
            raise UsageError(
                f"{origin} is a {names[0]}, which {self.script} cannot convert",
                "Update llama.cpp, or name a repository of GGUF files",
            )
        return "vision_config" in config or not self.projectors.isdisjoint(names)

    def prepare(
        self, folder: Path, files: Mapping[Path, Path], float_type: str, url: str | None
    ) -> Callable[..., None]:
        """Put `files` into a new `folder`, by their names there, and return a function to convert.

        That function takes the output's path, its expected size and any further flags. `url` is
        the model's page, which the output records.
        """
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name.suffix == ".json":
                _copy_without_code(file, folder / name)
            else:
                _link(file.resolve(), folder / name)
        scratch = folder.parent.parent
        keys, log_file = scratch / "metadata.json", scratch / "log"
        keys.write_text(json.dumps({"general.source.repo_url": url} if url else {}))
        argv = [self.python, self.script, folder, "--outtype", float_type, "--metadata", keys]
        if any(name.parent.name.endswith("_Dense") for name in files):
            argv.append("--sentence-transformers-dense-modules")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(scratch / "hub"), "HF_HUB_OFFLINE": "1"}

        def convert(output: Path, size: int | None, *flags: str) -> None:
            with log_file.open("wb") as log:
                process = subprocess.Popen(
                    [*map(str, argv), "--outfile", output, *flags],
                    cwd=scratch,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            if _wait_for(process, output, size) or not output.exists():
                said = _last_line(log_file.read_text(errors="replace"))
                raise InputError(
                    f"{self.script} failed on {folder.name}: {said}",
                    "Update llama.cpp, or name a repository of GGUF files. If the model needs "
                    "Python code of its own, which ggufkit never runs, convert it yourself",
                )

        return convert


def _wait_for(process: subprocess.Popen[bytes], output: Path, size: int | None) -> int:
    """Show how `output` grows until the process ends, and return its exit code."""
    shown = 0
    try:
        with progress("converting", size) as advance:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(timeout=1)
                written = output.stat().st_size if output.exists() else 0
                advance(written - shown)
                shown = written
    finally:
        process.kill()  # This matters after Ctrl-C.
        process.wait()


def _link(file: Path, link: Path) -> None:
    """An ordinary account on Windows may make only hard links, and those only within a drive."""
    with contextlib.suppress(OSError):
        link.symlink_to(file)
    if not link.exists() and not system.reflink_or_link(file, link):
        require_room(link.parent, file.stat().st_size, file.name, "Set XDG_CACHE_HOME to its drive")
        shutil.copyfile(file, link)


def _copy_without_code(source: Path, target: Path) -> None:
    """Copy a JSON file, less the `auto_map` entries by which transformers finds a model's code.

    Those for `AutoModel` stay: the converter reads them as names, and never builds a model.
    """

    def strip(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(classes := fields.get("auto_map"), dict):
            fields["auto_map"] = {k: v for k, v in classes.items() if k.startswith("AutoModel")}
        elif isinstance(classes, list):  # An older form, which names only a tokenizer.
            del fields["auto_map"]
        return fields

    try:
        target.write_text(json.dumps(json.loads(source.read_bytes(), object_hook=strip)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON ({error})", "Get it again") from None


def _last_line(output: str) -> str:
    return next(filter(None, map(str.strip, reversed(output.splitlines()))), "it said nothing")
