"""Addresses on the hub, against llama.cpp's own client on a loopback hub."""

import os
import subprocess

import pytest

from oracles import llama_cpp
from tests.hub import serving
from tests.store.picks import PICKS, publish_names


@pytest.mark.parametrize(("quant", "name"), [*PICKS.items(), ("Q4_K", None)])
def test_llama_cpp_downloads_the_file_that_a_quant_picks(quant, name):
    publish_names("served")
    with serving("served") as hub:
        settings = hub.settings("home") | {"MODEL_ENDPOINT": hub.url, "LLAMA_CACHE": "home"}
        command = [llama_cpp.tool("completion"), "-hf", f"org/repo:{quant}", "-n", "0"]
        subprocess.run(command, env=os.environ | settings, capture_output=True, input=b"")
    fetched = sorted(path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path)
    assert hub.requests and fetched[:1] == ([name] if name else [])
