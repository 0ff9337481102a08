"""Sources on the hub and in safetensors. The interop tests have the real converter."""

import json
import re
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants

import ggufkit
from ggufkit import shell
from ggufkit.container.metadata import text, u32
from ggufkit.container.model import open_model
from ggufkit.store import download, http
from ggufkit.store.locate import projector_for
from tests.helpers import (
    cluster,
    dense_parts,
    native,
    put,
    quantized,
    run,
    run_json,
    toy_model,
    with_changes,
    write_gguf,
)

REPO = "hf://org/repo"
# It stands in for llama.cpp's converter: it notes what it was given, and copies a GGUF.
CONVERTER = """
import json, os, shutil, sys
from pathlib import Path
home, words = Path(__file__).parent, sys.argv[1:]
if "--print-supported-models" in words:
    print("TEXT:", "- Text", "- Eyes", "MMPROJ:", "- Eyes", sep="\\n", file=sys.stderr)
    sys.exit()
files = {p.name: p.read_text("latin1") for p in Path(words[0]).rglob("*") if p.is_file()}
with open(home / "calls", "a") as calls:
    print(json.dumps({"words": words, "files": files, "variables": dict(os.environ)}), file=calls)
made = home / ("mmproj.gguf" if "--mmproj" in words else "text.gguf")
output = Path(words[words.index("--outfile") + 1])
if ("--no-mtp" in words) != ("needs_no_mtp" in files["config.json"]) and "mtp." not in str(files):
    sys.exit("The flag is wrong for this model")
output.write_text("half")
shutil.copy(made, output)
"""


@pytest.fixture(autouse=True)
def own_folders(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("user").absolute()))


@pytest.fixture
def converter(install):
    """Puts a converter into ~/llama.cpp, and gives a function that lists its calls."""
    put("user/llama.cpp/convert_hf_to_gguf.py", CONVERTER)
    put("user/llama.cpp/calls", "")
    model_at("user/llama.cpp/text.gguf")
    projector_at("user/llama.cpp/mmproj.gguf")
    return lambda: list(map(json.loads, Path("user/llama.cpp/calls").read_text().splitlines()))


def model_at(path, name="Tiny", **sizes):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return with_changes(dense_parts(**sizes), {"general.name": text(name)}, path=path)


def projector_at(path, name="Tiny", width=32, kind="F16"):
    keys = {"general.architecture": text("clip"), "general.name": text(name)}
    keys["clip.vision.projection_dim"] = u32(width)
    ones = np.ones((4, 32), {"F16": "f2", "F32": "f4"}[kind])
    return write_gguf(path, keys, {"v.blk.0.ffn_up.weight": (kind, (32, 4), ones.tobytes())})


def safetensors_at(folder, architecture="Text", kind="BF16", weights=1000, tensor="w", **config):
    put(f"{folder}/config.json", json.dumps({"architectures": [architecture], **config}))
    header = json.dumps({tensor: {"dtype": kind, "shape": [weights], "data_offsets": [0, 2000]}})
    data = struct.pack("<Q", len(header)) + header.encode() + bytes(2000)
    Path(folder, "model.safetensors").write_bytes(data)


def publish_quants(*kinds):
    source = model_at("source.gguf")
    for kind in kinds:
        shutil.copy(quantized(source, kind).path, f"served/Tiny-{kind}.gguf")


def cached(pattern):
    return sorted(path.name for path in Path("home").glob(f"models--*/snapshots/*/**/{pattern}"))


def printed(label, result):
    return shell.split(re.search(rf"^{label} \w+: +(.*)", result.stdout, re.M)[1])


def test_quantize_downloads_only_the_most_precise_and_its_check_line_passes(hub):
    publish_quants("Q4_0", "BF16", "F16", "Q8_0")
    result = run("quantize", REPO, "Q5_0")
    assert cached("*") == ["Tiny-BF16.gguf"] and "the most precise of 4" in result.stderr
    assert printed("Run", result)[-1] == "Tiny-BF16-quantize.gguf"
    run(*printed("Check", result)[1:], "--tokens", 64)
    run("verify", REPO, "Tiny-BF16-quantize.gguf", f"{REPO}:Q8_0", "--tokens", 64)


def test_other_commands_take_the_one_that_is_named(hub):
    publish_quants("Q4_0", "Q8_0")
    refused = run("repack", REPO, "--set", "a=b", code=2).stderr
    assert f"as in {REPO}/Tiny-Q4_0.gguf" in refused and not cached("*")
    run("repack", f"{REPO}:Q8_0", "--set", "a=b")
    run("split", f"{REPO}/Tiny-Q8_0.gguf", "--max-size", "190k", "-o", "served/in/parts.gguf")
    assert cached("*") == ["Tiny-Q8_0.gguf"]
    run("merge", f"{REPO}/in", "-o", "whole.gguf")
    assert Path("whole.gguf").read_bytes() == Path("served/Tiny-Q8_0.gguf").read_bytes()


def test_of_several_checkpoints_none_is_taken_for_the_most_precise(hub):
    model_at("served/A-F32.gguf")
    model_at("served/B-F32.gguf", blocks=2)
    message = run("quantize", REPO, "Q8_0", code=2).stderr
    assert f"ggufkit quantize {REPO}/B-F32.gguf" in message and not cached("*")


def test_a_paged_model_comes_with_its_table_and_manifest(hub):
    cluster(toy_model("toy.gguf"), "served/paged.gguf")
    run("repack", REPO, "--set", "a=b")
    assert cached("*") == sorted(path.name for path in Path("served").iterdir())


@pytest.fixture
def in_ranges(hub, monkeypatch):
    """Serves one model that takes many requests, and gives its bytes."""
    hub.digests = True
    monkeypatch.setattr(download, "RANGE_BYTES", 1 << 15)
    monkeypatch.setattr(download, "_CONNECTIONS", 1)
    return model_at("served/m.gguf").read_bytes()


def test_a_download_that_failed_goes_on_where_it_stopped(hub, in_ranges):
    hub.fail("m.gguf", [None] * 9 + ["cut"] + [503] * 2 * (len(http.PAUSES) + 1))
    assert "503" in run("merge", REPO, "-o", "out.gguf", code=2).stderr
    (partial,) = Path("home").glob("*/blobs/.*part")
    kept = partial.stat().st_size
    assert kept > len(in_ranges) / 4 and not cached("*")
    hub.fail("m.gguf", [])
    hub.starts.clear()
    assert "resuming" in run("merge", REPO, "-o", "out.gguf").stderr
    assert Path("out.gguf").read_bytes() == in_ranges
    assert min(set(hub.starts) - {0}) == kept  # The header is read again, from 0.


def test_a_damaged_download_is_not_kept(hub, in_ranges):
    hub.fail("m.gguf", [None] * 5 + ["garble"])
    assert "arrived damaged" in run("merge", REPO, "-o", "out.gguf", code=2).stderr
    assert not cached("*") and not any(Path("home").glob("*/blobs/*"))
    run("merge", REPO, "-o", "out.gguf")
    assert Path("out.gguf").read_bytes() == in_ranges


def test_what_was_downloaded_serves_while_the_hub_is_down(hub, in_ranges):
    run("merge", REPO, "-o", "first.gguf")
    hub.fail("", [503] * 99)
    run("merge", REPO, "-o", "second.gguf")
    assert Path("second.gguf").read_bytes() == in_ranges


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("Q4_KM",), "cannot encode"),
        (("Q4_0", "--calibrate", "absent.txt"), "absent.txt does not exist"),
        (("Q4_0", "--target", "olama"), "no target"),
        (("Q4_0", "--dry-run"), "must first be downloaded"),
        (("Q4_0", "--converter", "."), "--converter has no effect"),
        (("Q4_0", "--imatrix", "absent"), "absent does not exist"),
        (("--types-from", "absent"), "absent does not exist"),
        (("--vram-gib", 2), "no quant of"),
    ],
)
def test_a_command_that_cannot_succeed_downloads_nothing(hub, words, cause):
    model_at("served/m.gguf")
    assert cause in run("quantize", REPO, *words, code=2).stderr and not cached("*")


def test_the_disk_is_checked_for_the_download_and_the_conversion(hub, converter, monkeypatch):
    safetensors_at("served", weights=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    message = run("quantize", REPO, "Q8_0", code=2).stderr
    assert "downloading and converting needs 1.9 MiB" in message
    assert not cached("*.safetensors") and not converter()


def test_a_gated_repository_says_how_to_get_in(hub, converter):
    safetensors_at("served")
    hub.token = "another"
    assert "is gated. Accept its terms" in run("quantize", REPO, "Q8_0", code=2).stderr


def test_safetensors_are_converted_once_and_the_user_is_told_where(hub, converter):
    safetensors_at("served")
    first = run("quantize", REPO, "Q8_0")
    kept = re.search(r"kept for other sizes, as (.*)", first.stderr)[1]
    assert Path(kept).read_bytes() == Path("user/llama.cpp/text.gguf").read_bytes()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert kept in run("quantize", REPO, "Q4_0", "Q5_0").stderr
    assert len(converter()) == 1 and not cached("*")
    assert {"repo-quantize.gguf", "repo-Q4_0.gguf"} <= {path.name for path in Path().iterdir()}
    assert Path(run_json("plan", REPO)["model"]).samefile(kept)


def test_a_changed_folder_or_another_converter_converts_again(converter):
    safetensors_at("Name", kind="F16")
    words = "quantize", "Name", "Q8_0", "--force"
    run(*words)
    run(*words, "--converter", "user/llama.cpp")
    assert [call["words"][1:3] for call in converter()] == [["--outtype", "f16"]]
    put("Name/tokenizer.json", "{}")
    run(*words)
    put("user/llama.cpp/conversion/mended.py", "pass")
    run(*words)
    assert len(converter()) == 2
    run(*words, "--converter", "user/llama.cpp/convert_hf_to_gguf.py")
    assert len(converter()) == 3 and Path("Name-quantize.gguf").exists()


def test_work_in_the_models_own_folder_converts_once_and_never_starts_from_a_quant(converter):
    safetensors_at(".")
    for kind in ("Q8_0", "Q4_0"):
        assert "already" not in run("quantize", ".", kind, "-o", f"{kind}.gguf").stderr
        put("README.md", kind)
        put("notes.txt", kind)
    run("verify", ".", "Q4_0.gguf", "--tokens", 64)
    assert len(converter()) == 1
    model_at("full.gguf")
    run("quantize", ".", "Q5_0", "-o", "Q5_0.gguf")
    assert "using full.gguf" in run("quantize", ".", "Q4_1").stderr


def test_a_conversion_serves_while_the_hub_is_down_but_none_is_made_then(hub, converter):
    safetensors_at("served")
    run("quantize", REPO, "Q8_0")
    hub.fail("", [503] * 999)
    run("quantize", REPO, "Q4_0", "--force")
    shutil.rmtree("cache")
    assert "only a part" in run("quantize", REPO, "Q4_0", "--force", code=2).stderr


def test_quantize_prefers_safetensors_to_a_quant_and_a_full_gguf_to_them(hub, converter):
    safetensors_at("served")
    publish_quants("Q8_0")
    run("repack", REPO, "--set", "a=b")
    assert not converter()
    for source in (REPO, "served"):
        run("quantize", source, "Q4_0", "--force")
    assert len(converter()) == 2
    publish_quants("F16")
    assert "converted" not in run("quantize", REPO, "Q4_0").stderr


def test_the_converter_gets_no_code_no_way_to_name_any_and_no_token(hub, converter):
    classes = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    safetensors_at("served", auto_map=classes, text_config={"auto_map": classes})
    put("served/tokenizer_config.json", '{"\\u0061uto_map": ["other/repo--code.Slow", null]}')
    for name in ("mine.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"):
        put(f"served/{name}", "")
    run("quantize", REPO, "Q8_0")
    ((_, files, variables),) = (call.values() for call in converter())
    needed = ["config.json", "model.safetensors", "tokenizer_config.json"]
    assert sorted(files) == cached("*.*") == needed
    assert "AutoConfig" not in files["config.json"] and files["tokenizer_config.json"] == "{}"
    assert variables["HF_HUB_OFFLINE"] == "1" and "secret" not in variables.values()


def test_a_converter_in_the_models_own_folder_is_never_taken(install, monkeypatch):
    safetensors_at(".")
    for folder in (".", "llama.cpp"):
        put(f"{folder}/convert_hf_to_gguf.py", CONVERTER)
    monkeypatch.setenv("PATH", ".:")
    assert "git clone" in run("quantize", ".", "Q8_0", code=2).stderr


@pytest.mark.parametrize("program", ["tree/build/bin/llama-server", "tree/anything"])
@pytest.mark.posix
def test_the_converter_is_found_through_the_path(converter, program, monkeypatch):
    safetensors_at("Name")
    shutil.move("user/llama.cpp", "tree")
    put(program, "")
    Path(program).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path(program).parent.absolute()))
    assert "tree/convert_hf_to_gguf.py" in run("quantize", "Name", "Q8_0").stderr


@pytest.mark.parametrize(
    ("script", "architecture", "remedy"),
    [
        (None, "Text", "git clone --depth 1 https://github.com/ggml-org/llama.cpp ~/llama.cpp"),
        ("import absent_package", "Text", "pip install '.[convert]'"),
        (CONVERTER, "Novel", "is a Novel, which"),
    ],
    ids=["no converter", "no packages", "an unknown class"],
)
def test_what_converting_lacks_is_said_before_the_download(
    hub, install, script, architecture, remedy
):
    safetensors_at("served", architecture)
    if script:
        put("user/llama.cpp/convert_hf_to_gguf.py", script)
    assert remedy in run("quantize", REPO, "Q8_0", code=2).stderr
    assert not cached("*.safetensors")


def test_mtp_blocks_are_left_out_only_for_a_target_that_cannot_load_them(converter):
    safetensors_at("Name", tensor="mtp.fc.weight")
    for target in ("llama.cpp", "ollama", "llama.cpp", "ollama"):
        run("quantize", "Name", "Q8_0", "--force", "--target", target)
    result = run("verify", "Name", "Name-quantize.gguf", "--skip", "behaviour")
    assert "Name-no-mtp" in result.stderr
    assert ["--no-mtp" in call["words"] for call in converter()] == [False, True]


def test_a_fine_tune_that_has_lost_its_mtp_blocks_is_converted(converter):
    safetensors_at("Name", needs_no_mtp=True)
    run("quantize", "Name", "Q8_0")
    assert ["--no-mtp" in call["words"] for call in converter()] == [False, True]


def test_a_failed_conversion_leaves_nothing_and_gives_the_converters_reason(converter):
    safetensors_at("Name")
    Path("user/llama.cpp/text.gguf").unlink()
    assert "failed on Name: FileNotFoundError" in run("quantize", "Name", "Q8_0", code=2).stderr
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_a_clone_without_its_large_files_is_named(converter):
    safetensors_at("Name")
    put("Name/model.safetensors", "version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in run("quantize", "Name", "Q8_0", code=2).stderr


def projector_of(path):
    found = projector_for(open_model(Path(path)))
    return found and found.path.read_bytes()


def test_a_converted_vision_model_gets_one_projector_beside_its_outputs(converter):
    safetensors_at("Name", "Eyes")
    result = run("quantize", "Name", "Q8_0", "-o", "out/best.gguf")
    assert printed("Run", result)[-2:] == ["--mmproj", native("out/mmproj-Name.gguf")]
    run("quantize", "Name", "Q4_0", "--size", "least", "-o", "out")
    run("repack", "Name", "--set", "a=b", "-o", "out/")
    assert [path.name for path in Path("out").glob("mmproj*.gguf")] == ["mmproj-Name.gguf"]
    for name in ("best", "Name-least", "Name"):
        assert projector_of(f"out/{name}.gguf") == Path("user/llama.cpp/mmproj.gguf").read_bytes()


def test_no_model_loses_its_projector_to_another_or_inherits_one():
    for name in "AB":
        model_at(f"{name}/m-F32.gguf", name)
        projector_at(f"{name}/mmproj-m.gguf", f"The eyes of {name}")
    run("quantize", "A", "Q8_0", "Q4_0", "-o", "out")
    run("quantize", "B", "Q4_0", "-o", "out", "--force")
    assert projector_of("out/m-Q8_0.gguf") == Path("A/mmproj-m.gguf").read_bytes()
    assert projector_of("out/m-Q4_0.gguf") == Path("B/mmproj-m.gguf").read_bytes()
    run("quantize", model_at("C/m-F32.gguf", "C"), "Q4_0", "-o", "out", "--force")
    assert projector_of("out/m-Q4_0.gguf") is None


def test_if_only_the_projector_cannot_be_converted_every_run_says_so(converter):
    safetensors_at("Name", vision_config={})
    Path("user/llama.cpp/mmproj.gguf").unlink()
    for _ in range(2):
        result = run("quantize", "Name", "Q8_0", "--force")
        assert "takes only text" in result.stderr and "--mmproj" not in result.stdout
    projector_at("user/llama.cpp/mmproj.gguf")
    shutil.rmtree(re.search("To try again, delete (.*)", result.stderr)[1])
    assert "--mmproj" in run("quantize", "Name", "Q8_0", "--force").stdout


def test_a_repositorys_projector_of_16_bits_comes_along(hub):
    model_at("served/BF16/m.gguf")
    for kind in ("F32", "F16"):
        projector_at(f"served/mmproj-{kind}.gguf", name="Another name", kind=kind)
    plan = ggufkit.plan_repack(f"{REPO}/BF16", "out.gguf", ggufkit.Options(type="Q8_0"))
    ggufkit.write(plan)
    assert cached("mmproj*") == ["mmproj-F16.gguf"]
    assert plan.projector.read_bytes() == Path("served/mmproj-F16.gguf").read_bytes()


@pytest.mark.parametrize(
    ("file", "name", "width", "belongs"),
    [
        ("mmproj-F16.gguf", "Tiny", 32, True),
        ("mmproj-tiny.gguf", "Other", 32, True),
        ("mmproj-F16.gguf", "Other", 32, False),
        ("mmproj-tiny.gguf", "Tiny", 64, False),
    ],
)
def test_a_projector_beside_a_model_is_used_only_if_it_is_that_models(file, name, width, belongs):
    projector_at(file, name, width)
    result = run("quantize", model_at("tiny-F32.gguf"), "Q8_0", "-o", "out/q.gguf")
    assert ("--mmproj" in printed("Run", result)) == belongs
    assert projector_of("out/q.gguf") == (Path(file).read_bytes() if belongs else None)
    doubtful = width == 32 and not belongs
    assert result.stderr.count("rename it to mmproj-tiny-F32.gguf") == doubtful


@pytest.mark.parametrize("step", [("repack", "--set", "a=b"), ("quantize", "Q8_0")])
def test_a_projector_that_the_user_rewrote_belongs_to_the_model_that_it_is_named_for(step):
    run(step[0], projector_at("eyes.gguf", "Other"), *step[1:], "-o", "mmproj-tiny.gguf")
    assert projector_of(model_at("tiny-F32.gguf")) == Path("mmproj-tiny.gguf").read_bytes()


def test_plan_estimates_what_fits_from_safetensors_headers(hub):
    shape = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
    safetensors_at("served", weights=2**34, num_key_value_heads=8, **shape)
    machine = "--ram-gib", 16, "--reserve-gib", 4, "--vram-gib", 12
    on_gpu, in_memory = run_json("plan", REPO, *machine)["options"]
    # 2 GiB of the card are reserved, and Llama 3 8B's context of 8,192 tokens takes 1 GiB.
    assert (on_gpu["bits"], in_memory["bits"]) == (4.5, 10.5)
    assert f"ggufkit quantize {REPO} --vram-gib 12\n" in run("plan", REPO, *machine).stdout
    safetensors_at("local", weights=2**34, model_type="qwen3_5_text")
    assert (
        "--bpw 4 --calibrate auto" in run("plan", "local", "--ram-gib", 6, "--vram-gib", 0).stdout
    )
    assert "ggufkit quantize" in run("inspect", REPO, code=2).stderr
    assert not cached("*.safetensors")


def test_types_from_reads_only_the_header_of_a_quant_on_the_hub(hub):
    publish_quants("Q5_0")
    run("quantize", "source.gguf", "--types-from", f"{REPO}:Q5_0", "-o", "copy.gguf")
    assert Path("copy.gguf").read_bytes() == Path("served/Tiny-Q5_0.gguf").read_bytes()
    assert not cached("*")
