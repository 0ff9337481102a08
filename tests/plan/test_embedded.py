from pathlib import Path

import pytest

from tests.helpers import put, run, run_json

DRIVE = 'description = "Falcon lab"\nlatency_ms = 3\nqueue_depth = 4\nbandwidth_mb_s = 100\n'


def embedded_layout(model, layout):
    Path("out").mkdir()
    run("split", model, "--ram-gib", 8, "--layout", layout, "-o", "out/m.gguf")
    return run_json("inspect", "out")["plan"]["machine"]["layout"]


@pytest.mark.parametrize("name", ["falcon.toml", "nvme.toml"])
def test_a_users_own_layout_is_embedded_by_its_figures_alone(model, name):
    put(name, DRIVE)
    layout = embedded_layout(model, name)
    assert (layout["name"], layout["description"], layout["latency_ms"]) == ("custom", "", 3)


def test_a_shipped_layout_keeps_its_name(model):
    assert embedded_layout(model, "hdd")["name"] == "hdd"
