import errno
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants

import ggufkit
from ggufkit import shell
from ggufkit.container.header import TensorSpec, encode_header
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from ggufkit.container.types import F32
from ggufkit.store import http
from ggufkit.table.model import headers_of
from ggufkit.units import MIB, format_size
from tests.helpers import (
    cluster,
    contents,
    moe_model,
    native,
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


def publish(kind):
    """Returns the name of the file to ask for."""
    if kind == "shards":
        run("split", moe_model(widths=(128, 128)), "--max-size", "3MiB", "-o", "served/m.gguf")
        return max(Path("served").glob("*.gguf")).name
    if kind == "paged":
        return cluster(toy_model("toy.gguf"), "served/m.gguf").name
    words = {"test.words": Value.array(Kind.STRING, [f"{i:09}" for i in range(150_000)])}
    parts = parts_of(moe_model(widths=(192, 192)))
    with_changes(parts, words, path="served/m.gguf")  # a header of several ranges
    return "m.gguf"


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        ("{}/files", "single"),
        ("{}/files", "shards"),
        ("{}/files", "paged"),
        ("hf://org/repo", "shards"),
        pytest.param("hf://org/repo", "single", marks=pytest.mark.long),
        pytest.param("hf://org/repo", "paged", marks=pytest.mark.long),
    ],
)
@pytest.mark.posix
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
    run("quantize", moe_model(widths=(32, 32)), "Q8_0", "Q4_0", "-o", "served")
    Path("served/big").mkdir()
    run("split", "moe.gguf", "--max-size", "700KiB", "-o", "served/big/moe-F32.gguf")
    put("served/broken.gguf", "<html>")
    with_changes(parts_of("moe.gguf"), {"general.type": text("mmproj")}, path="served/mmproj.gguf")
    remote, local = (run_json("plan", each, *MACHINE) for each in ("hf://org/repo", "served"))
    names = [each.pop("model").removeprefix("hf://org/repo/") for each in remote["ranking"]]
    assert names == [
        Path(each.pop("model")).relative_to("served").as_posix() for each in local["ranking"]
    ]
    assert remote["ranking"][:3] == local["ranking"][:3]
    assert (len(names), names[0], names[3]) == (4, "moe-Q8_0.gguf", "broken.gguf")
    assert "hf://org/repo/broken.gguf is a web page" in remote["ranking"][3]["problem"]
    printed = run("plan", f"{hub.url}/org/repo/tree/main", *MACHINE).stdout
    assert "download org/repo moe-Q8_0.gguf moe-Q8_0.manifest.json --revision main" in printed
    best = run_json("plan", "hf://org/repo/big", *MACHINE)["model"]
    assert best.startswith(native("repo/big/moe-F32"))
    assert "Name one of them" in refusal("inspect", "hf://org/repo")


def test_the_token_goes_to_the_hub_and_to_nobody_else(hub):
    toy_model("served/m.gguf")
    with serving("served") as other:
        hub.token, hub.storage = "secret", other
        assert ggufkit.inspect("hf://org/repo")["architecture"] == "qwen4exp"
        ggufkit.inspect(f"{other.url}/org/repo/resolve/main/m.gguf")
        assert (hub.authorizations, other.authorizations) == ({"Bearer secret"}, {None})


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
        ({}, "hf://org/repo@v2/other.gguf", "hf://org/repo@v2/other.gguf does not exist"),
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


def test_a_server_that_is_not_there_is_named(hub):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused.getsockname()[1]}/m.gguf"
        assert f"the server of {address} cannot be reached" in refusal("inspect", address)


def test_a_file_that_changes_between_two_ranges_is_refused(hub, monkeypatch):
    name, parse = publish("single"), http.parse_header

    def touch_and_parse(*arguments, **more):
        os.utime(f"served/{name}", (0, 0))
        return parse(*arguments, **more)

    monkeypatch.setattr(http, "parse_header", touch_and_parse)
    assert "changed while it was read" in refusal("inspect", f"hf://org/repo/{name}")


def test_a_missing_shard_on_a_server_is_named(hub):
    name = publish("shards")
    (first := min(Path("served").glob("*.gguf"))).unlink()
    assert f"Missing: {first.name}" in refusal("plan", f"hf://org/repo/{name}")


def test_other_commands_say_how_to_download():
    assert "ggufkit plan hf://org/repo/m.gguf" in refusal("validate", "hf://org/repo/m.gguf")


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


@pytest.mark.long
def test_a_name_that_starts_with_a_dash_can_be_downloaded(hub):
    shutil.copy(toy_model("toy.gguf"), "served/-b.gguf")
    subprocess.run(run_json("plan", "hf://org/repo", *MACHINE)["download"], check=True)
    assert Path("repo/-b.gguf").read_bytes() == Path("toy.gguf").read_bytes()


@pytest.mark.parametrize("kind", ["shards", "paged"])
def test_sizes_in_a_plan_are_those_of_the_files_to_download(hub, kind):
    name = publish(kind)
    files = [path for path in Path("served").iterdir() if path.suffix in (".gguf", ".ngram")]
    size = sum(path.stat().st_size for path in files if ".undo." not in path.name)
    plan = run_json("plan", f"hf://org/repo/{name}", Path("served", name), *MACHINE)
    assert [plan["size"], *(each["size"] for each in plan["ranking"])] == [size] * 3
    assert f"({format_size(size)})." in run("plan", f"hf://org/repo/{name}", *MACHINE).stdout


def test_a_quant_that_the_repository_has_only_in_part_is_said_not_to_run(hub):
    Path("served", publish("shards")).unlink()
    toy_model("served/whole.gguf")
    toy_model("served/big.gguf.part1of2")
    put("served/empty.gguf", "")
    ranking = run_json("plan", "hf://org/repo", *MACHINE)["ranking"]
    whole, pieces, empty, shards = (each["problem"] for each in ranking)
    assert not whole and "Join the pieces" in pieces and "is empty" in empty and "Missing" in shards


def test_one_of_a_repositorys_checkpoints_is_ranked_by_the_command_that_is_offered(hub):
    parts = parts_of(moe_model(widths=(1, 1)))
    for tune in ("base", "chat"):
        for quant in ("F16", "Q8_0"):
            keys = {"general.finetune": text(tune)}
            with_changes(parts, keys, path=f"served/Bell-{tune}-{quant}.gguf")
    words = shell.split(refusal("plan", "hf://org/repo", *MACHINE).rpartition(" or ")[2])
    assert words == ["ggufkit", "plan", "hf://org/repo/Bell-chat-*"]
    names = [each["model"] for each in run_json(*words[1:], *MACHINE)["ranking"]]
    assert names == [f"hf://org/repo/Bell-chat-{quant}.gguf" for quant in ("F16", "Q8_0")]


def test_beside_a_folders_one_model_its_subfolders_are_pointed_out(toy):
    Path("big").mkdir()
    shutil.copy(toy, "big")
    assert native("run: ggufkit plan toy.gguf big/toy.gguf") in run("plan", *MACHINE).stderr


def test_a_header_that_claims_more_than_any_drive_holds_is_no_download():
    Path("m.gguf").write_bytes(encode_header({}, [TensorSpec("a", (1 << 30, 1 << 30), F32)]))
    assert "is damaged: it claims" in refusal("plan", "m.gguf")


def test_a_download_that_ends_inside_its_header_is_refused(toy):
    os.truncate(toy, 100)
    assert "ends inside its header" in refusal("plan", toy)


def test_a_subfolder_that_cannot_be_listed_stops_a_ranking(monkeypatch):
    for folder in ("quants/Q4", "quants/Q8"):
        Path(folder).mkdir(parents=True)
    toy_model("quants/Q4/m.gguf")
    listdir = os.listdir

    def guarded(folder):
        if Path(folder).name == "Q8":
            raise PermissionError(errno.EACCES, "Permission denied", str(folder))
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", guarded)
    assert native("quants/Q8: Permission denied") in refusal("plan", "quants", "--ram-gib", 8)
