from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from ggufkit.check import verify


# OLD: ggufkit.check.verify.suggest_options
def suggest_options(source: Path, outputs: Sequence[Path], file: Path | None) -> SimpleNamespace:
    options, reason = verify.suggest_options(source, outputs, file)
    return SimpleNamespace(options=options, reason=reason)
