import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

import ggufkit
from ggufkit.container.header import encode_header
from ggufkit.container.model import open_model
from ggufkit.container.types import F32
from ggufkit.container.values import Kind, Value, text
from ggufkit.ngram.format import Slab
from ggufkit.ngram.paged import headers_of
from ggufkit.store.remote import ranges
from ggufkit.units import MIB
from tests.helpers import (
    FIXTURE,
    cluster,
    contents,
    moe_model,
    parts_of,
    put,
    refusal,
    run,
    run_json,
    toy_model,
    with_changes,
)
from tests.hub import serving

MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")
TIGHT = ("--ram-gib", 0.011, "--vram-gib", 0, "--reserve-gib", 0, "--ctx", 16, "--layout", "hdd")


@pytest.fixture
def hub(monkeypatch):
    """Serves ./served, with a cache and a token of this test's own."""
    Path("served").mkdir()
    with serving("served") as server:
        settings = server.settings("home") | {"HF_TOKEN": "secret"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", settings["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


def publish(kind):
    """Returns the name of the file to ask for."""
    if kind == "shards":
        run("split", FIXTURE, "--max-size", "17MiB", "-o", "served/m.gguf")
        return max(Path("served").glob("*.gguf")).name
    if kind == "paged":
        return cluster(toy_model("toy.gguf"), "served/m.gguf").name
    words = {"test.words": Value.array(Kind.STRING, [f"{i:09}" for i in range(150_000)])}
    with_changes(parts_of(FIXTURE), words, path="served/m.gguf")  # a header of several ranges
    return "m.gguf"


@pytest.mark.parametrize("kind", ["single", "shards", "paged"])
@pytest.mark.parametrize("start", ["hf://org/repo", "{}/files"])
def test_a_plan_from_an_address_is_that_of_the_files_which_its_command_downloads(hub, kind, start):
    address = f"{start.format(hub.url)}/{publish(kind)}"
    plan = run_json("plan", address, *TIGHT)
    headers = headers_of(open_model(min(Path("served").glob("*.gguf"))))
    assert sum(hub.sent) <= sum(2 * header.size + MIB for header in headers)
    assert (len(headers) > 1) == (kind != "single")
    facts = run_json("inspect", address, "--keys", "--tensors")

    subprocess.run(plan["download"], check=True, capture_output=True)
    assert plan | {"download": []} == run_json("plan", plan["model"], *TIGHT)
    local = run_json("inspect", plan["model"], "--keys", "--tensors")
    assert facts | {"download": [], "history": local["history"]} == local
    arrived = Path(plan["model"]).parent
    for header in headers:
        assert (arrived / header.path.name).read_bytes() == header.path.read_bytes()
    assert bool(local["history"]) == (kind != "single" and start.startswith("hf"))


def test_a_repository_is_ranked_as_its_folder_is(hub):
    run("quantize", moe_model(widths=(256, 256)), "Q8_0", "Q4_0", "-o", "served")
    Path("served/big").mkdir()
    run("split", "moe.gguf", "--max-size", "5MiB", "-o", "served/big/moe-F32.gguf")
    put("served/broken.gguf", "<html>")
    with_changes(parts_of("moe.gguf"), {"general.type": text("mmproj")}, path="served/mmproj.gguf")
    remote, local = (run_json("plan", each, *MACHINE) for each in ("hf://org/repo", "served"))
    names = [each.pop("model").removeprefix("hf://org/repo/") for each in remote["ranking"]]
    assert names == [each.pop("model").removeprefix("served/") for each in local["ranking"]]
    assert remote["ranking"][:3] == local["ranking"][:3]
    assert (len(names), names[0], names[3]) == (4, "moe-Q8_0.gguf", "broken.gguf")
    assert "hf://org/repo/broken.gguf is a web page" in remote["ranking"][3]["problem"]
    printed = run("plan", f"{hub.url}/org/repo/tree/main", *MACHINE).stdout
    assert "download org/repo moe-Q8_0.gguf moe-Q8_0.manifest.json --revision main" in printed
    assert run_json("plan", "hf://org/repo/big", *MACHINE)["model"].startswith("repo/big/moe-F32")
    assert "Name one of them" in refusal("inspect", "hf://org/repo")


def test_the_token_goes_to_the_hub_and_to_nobody_else(hub):
    shutil.copy(FIXTURE, "served/m.gguf")
    with serving("served") as other:
        hub.token, hub.storage = "secret", other
        assert ggufkit.inspect("hf://org/repo")["architecture"] == "qwen4exp"
        ggufkit.inspect(f"{other.url}/org/repo/resolve/main/m.gguf")
        assert (hub.authorizations, other.authorizations) == ({"Bearer secret"}, {None})


def test_a_model_in_the_hubs_cache_needs_no_download_and_no_network(hub, monkeypatch):
    shutil.copy(toy_model("toy.gguf"), "served")
    hf = Path(sys.executable).with_name("hf")
    subprocess.run([hf, "download", "org/repo", "toy.gguf"], check=True, capture_output=True)
    hub.sent.clear()
    plan = run_json("plan", "hf://org/repo", *MACHINE)
    assert plan["download"] == [] and Path(plan["model"]).is_file() and len(hub.sent) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run_json("plan", "hf://org/repo/toy.gguf", *MACHINE) == plan
    assert "HF_HUB_OFFLINE is set" in refusal("plan", "hf://org/repo/other.gguf")


@pytest.mark.parametrize(
    ("behaviour", "address", "words"),
    [
        ({"token": "another"}, "hf://org/repo", "hf://org/repo/m.gguf is gated. Accept its terms"),
        ({"token": "secret"}, "SITE/m.gguf", "is gated"),
        ({"ranges": False}, "SITE/m.gguf", "does not send parts of a file. Download the file"),
        ({"redirect": "/login?next=1"}, "SITE/m.gguf", "/login, which may ask you to sign in"),
        ({"redirect": "/files/m.gguf"}, "SITE/m.gguf", "redirects without end"),
        ({"latency": 1}, "SITE/m.gguf", "did not answer in time"),
        ({"latency": 1}, "hf://org/repo", "did not answer in time"),
        ({}, "SITE/other.gguf", "/files/other.gguf does not exist"),
        ({}, "SITE/empty/", "only the hub's folders can be listed"),
        ({}, "SITE/empty/e.bin", "is empty"),
        ({}, "SITE/empty/cut.bin", "/files/empty/cut.bin is cut off"),
        ({}, "hf://org/other", "does not exist, or is private"),
        ({}, "hf://org/repo/other.gguf", "hf://org/repo/other.gguf does not exist"),
        ({}, "hf://org/repo/empty", "holds no GGUF file"),
        ({}, "hf://org", "Write it as hf://ORG/REPO"),
    ],
)
def test_each_failure_of_a_server_has_its_words(hub, monkeypatch, behaviour, address, words):
    shutil.copy(toy_model("toy.gguf"), "served/m.gguf")
    put("served/empty/e.bin", "")
    Path("served/empty/cut.bin").write_bytes(Path("toy.gguf").read_bytes()[:-999])
    monkeypatch.setattr(
        constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05 if "latency" in behaviour else 60
    )
    with serving("served") as site:
        vars(site if "SITE" in address else hub).update(behaviour)
        assert words in refusal("plan", address.replace("SITE", f"{site.url}/files"), *MACHINE)


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused.getsockname()[1]}/m.gguf"
        assert f"the server of {address} cannot be reached" in refusal("inspect", address)


def test_a_file_that_changes_between_two_ranges_is_refused(hub, monkeypatch):
    name, parse = publish("single"), ranges.parse_header

    def touch_and_parse(*arguments, **more):
        os.utime(f"served/{name}", (0, 0))
        return parse(*arguments, **more)

    monkeypatch.setattr(ranges, "parse_header", touch_and_parse)
    assert "changed while it was read" in refusal("inspect", f"hf://org/repo/{name}")


def test_a_missing_shard_on_a_server_is_named(hub):
    name = publish("shards")
    (first := min(Path("served").glob("*.gguf"))).unlink()
    assert f"Missing: {first.name}" in refusal("plan", f"hf://org/repo/{name}")


def test_other_commands_say_how_to_download():
    assert "ggufkit plan hf://org/repo/m.gguf" in refusal("repack", "hf://org/repo/m.gguf")


@pytest.mark.parametrize("suffix", ["", ".part"])
@pytest.mark.parametrize("kind", ["single", "shards", "paged"])
def test_an_unfinished_download_is_planned_as_the_whole_model(kind, suffix):
    Path("served").mkdir()
    path = Path("served", publish(kind))
    plan, facts = run_json("plan", path, *TIGHT), run_json("inspect", path)
    for header in headers_of(open_model(path)):
        os.truncate(header.path, header.size)
        header.path.rename(f"{header.path}{suffix}")
    before = contents("served")
    assert run_json("plan", f"{path}{suffix}", *TIGHT) == plan
    assert run_json("inspect", f"{path}{suffix}") == facts
    assert "finish the download" in run("plan", f"{path}{suffix}", *TIGHT).stderr
    assert "cut off" in refusal("repack", f"{path}{suffix}", "--set", "general.name=x")
    assert contents("served") == before


def test_unfinished_shards_are_one_model_by_a_glob_by_their_folder_and_behind_placeholders():
    Path("served").mkdir()
    plan = run_json("plan", Path("served", publish("shards")), *TIGHT)
    for path in sorted(Path("served").glob("*.gguf")):
        os.truncate(path.rename(f"{path}.part"), 1 << 17)
    parts = sorted(Path("served").glob("*.part"))
    assert run_json("plan", *parts, *TIGHT) == run_json("plan", "served", *TIGHT) == plan
    parts[0].with_suffix("").touch()
    assert run_json("plan", parts[0], *TIGHT) == run_json("plan", plan["model"], *TIGHT) == plan


def test_one_file_that_cannot_be_had_hides_no_other(hub):
    for name in ("a.gguf", "-b.gguf"):
        shutil.copy(toy_model("toy.gguf"), f"served/{name}")
    hub.token, hub.gated = "another", "a.gguf"
    plan = run_json("plan", "hf://org/repo", *MACHINE)
    assert "is gated" in plan["ranking"][1]["problem"]
    subprocess.run(plan["download"], check=True, capture_output=True)
    Path("repo/dead.gguf").symlink_to("nowhere")
    assert "is gone" in run_json("plan", "repo", *MACHINE)["ranking"][1]["problem"]


def test_beside_a_folders_one_model_its_subfolders_are_pointed_out(toy):
    Path("big").mkdir()
    shutil.copy(toy, "big")
    assert "run: ggufkit plan toy.gguf big/toy.gguf" in run("plan", *MACHINE).stderr


def test_a_header_that_claims_more_than_any_drive_holds_is_no_download():
    Path("m.gguf").write_bytes(encode_header({}, [Slab("a", (1 << 30, 1 << 30), F32)]))
    assert "is damaged: it claims" in refusal("plan", "m.gguf")


def test_a_download_that_ends_inside_its_header_is_refused(toy):
    os.truncate(toy, 100)
    assert "ends inside its header" in refusal("plan", toy)
