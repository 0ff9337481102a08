"""Other people's programs, models and text, fetched into a cache outside the repository.

The interop tests, the benchmarks and the scripts that build fixtures share them. Nothing here
ships in the wheel.
"""

import os
import subprocess
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

CACHE = Path(os.environ.get("GGUFKIT_ORACLES", Path.home() / ".cache" / "ggufkit-oracles"))
REPOSITORY = Path(__file__).resolve().parent.parent


def run(*command: object, cwd: Path | None = None) -> str:
    """Run a program quietly, and return its output; if it fails, raise with the end of that."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout + done.stderr


def requirements(platform: str, version: str) -> list[str]:
    """Return what the tests need on another system. pip itself would apply this one's markers."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = map(Requirement, (*project["dependencies"], *extras["parquet"], *extras["report"]))
    system = {"sys_platform": platform, "python_version": version}
    needed = (each for each in listed if not each.marker or each.marker.evaluate(system))
    return [*(str(each).partition(";")[0] for each in needed), "hypothesis", "pytest"]
