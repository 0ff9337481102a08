"""Room on disk for files that last only as long as some work does."""

import shutil
from pathlib import Path

from ggufkit.errors import OutputError
from ggufkit.units import format_size


def require_room(folder: Path, size: int, purpose: str, remedy: str) -> None:
    """Refuse to write `size` more bytes to `folder`, unless its drive has room for them."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OutputError(
            f"{folder.resolve()} has {format_size(free)} free, and {purpose} needs "
            f"{format_size(size)} more. {remedy}"
        )
