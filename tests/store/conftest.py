import os
import shutil
import sysconfig
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from ggufkit.store import http
from tests.helpers import moe_model
from tests.hub import serving


@pytest.fixture
def hub(monkeypatch):
    """Serves ./served, with a cache and a token of this test's own. Retries do not pause."""
    Path("served").mkdir()
    with serving("served") as server:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        settings = server.settings("home") | {"HF_TOKEN": "secret"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # for hf
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", settings["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 60)
        monkeypatch.setattr(http, "PAUSES", [0] * len(http.PAUSES))
        huggingface_hub.close_session()  # A new client reads the environment again.
        yield server
        huggingface_hub.close_session()


@pytest.fixture
def quants(hub):
    """Serves three quants of one model, and gives their names."""
    names = [f"moe-{quant}.gguf" for quant in ("Q4_K_M", "Q6_K", "Q8_0")]
    model = moe_model(widths=(16, 16))
    for name in names:
        shutil.copy(model, f"served/{name}")
    return names
