"""Other people's programs, models and text, fetched into a cache outside the repository.

The interop tests, the benchmarks and the scripts that build fixtures share them. Nothing here
ships in the wheel.
"""

import os
import subprocess
from pathlib import Path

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
