import shutil
from pathlib import Path

import pytest

import ggufkit
from tests.helpers import moe_model, native, refusal, run, run_json
from tests.store.picks import PICKS, publish_names

MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")


def test_a_quant_after_a_colon_picks_the_file_that_llama_cpp_does(hub):
    publish_names("served")
    picked = {quant: ggufkit.inspect(f"hf://org/repo:{quant}")["model"] for quant in PICKS}
    assert picked == {quant: native(f"repo/{name}") for quant, name in PICKS.items()}


def test_a_quant_that_several_files_have_or_none_names_them(hub):
    publish_names("served")
    assert "also matches m-UD-Q6_K.gguf" in run("inspect", "hf://org/repo:Q6_K").stderr
    message = refusal("inspect", "hf://org/repo:Q4_K")
    assert "m-Q4_K_M.gguf" in message and "mmproj" not in message


@pytest.mark.parametrize(
    "address",
    [
        "hf://org/repo@main:Q8_0",
        "hf://org/repo/in/a b-Q8_0.gguf?download=true",
        "hf://org/repo/in/*",
        "hf.co/org/repo:Q8_0",
        "huggingface.co/org/repo/tree/main/in",
        "https://hf.co/org/repo:q8_0",
        "https://huggingface.co/org/repo?show_file_info=in%2Fa+b-Q8_0.gguf",
        "https://huggingface.co/org/repo/tree/main?show_file_info=in/a%20b-Q8_0.gguf&x=1#top",
        "https://huggingface.co/org/repo/tree/main/in/",
        "https://www.huggingface.co/org/repo/blob/main/in/a%20b-Q8_0.gguf#metadata",
        "http://HuggingFace.co/org/repo/resolve/main/in/a%20b-Q8_0.gguf?download=true",
        "MIRROR/org/repo?show_file_info=in/a%20b-Q8_0.gguf",
        "MIRROR/org/repo/blob/main/in/a%20b-Q8_0.gguf",
    ],
)
def test_each_spelling_of_a_file_on_the_hub_names_it(hub, only_to_the_hub, address):
    Path("served/in").mkdir()
    shutil.copy(moe_model("served/m-Q4_0.gguf", widths=(1,)), "served/in/a b-Q8_0.gguf")
    assert ggufkit.inspect(address.replace("MIRROR", hub.url))["model"] == native(
        "repo/in/a b-Q8_0.gguf"
    )


@pytest.mark.parametrize("ending", ["/", ".git", "?local-app=llama.cpp", "#usage", "/tree/main"])
def test_each_spelling_of_a_repositorys_page_ranks_it(hub, only_to_the_hub, quants, ending):
    plan = run_json("plan", f"https://huggingface.co/org/repo{ending}", *MACHINE)
    assert len(plan["ranking"]) == len(quants)


def test_a_folder_that_is_named_like_the_hub_is_a_folder(hub, only_to_the_hub):
    Path("hf.co/org/repo").mkdir(parents=True)
    path = moe_model("hf.co/org/repo/m.gguf")
    assert ggufkit.inspect("hf.co/org/repo")["model"] == str(path) and not hub.requests


def test_llama_cpps_spelling_with_no_scheme_is_told_to_add_one():
    assert "write hf://org/repo:Q4_K_M" in refusal("plan", "org/repo:Q4_K_M")


@pytest.fixture
def only_to_the_hub(hub, monkeypatch):
    """Makes the loopback hub the proxy, so that a misread address cannot leave this machine."""
    monkeypatch.setenv("ALL_PROXY", hub.url)
