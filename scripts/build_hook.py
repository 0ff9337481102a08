"""The hook by which hatchling cross-compiles the bridge whenever it builds a wheel."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BridgeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        runpy.run_path(str(Path(self.root, "ggufkit", "bridge", "compiling.py")))["build_all"]()
        build_data["artifacts"].append("/ggufkit/bridge/built")
