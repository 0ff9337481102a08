import concurrent.futures
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.runner.model import Runner
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.profile import encode_profile, read_profile
from ggufkit.table.reader import open_table
from ggufkit.table.reads import paged_pages
from oracles import llama_cpp
from tests.by_the_document import rows_by_the_document
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    cluster,
    dense_parts,
    flip,
    floats,
    parts_of,
    run,
    table_files,
    with_changes,
    write_gguf,
)  # fmt: skip
from tests.interop.programs import BRIDGE, EXEC, PROMPTS, server

MODELS = ["fixture", "qwen", "deepseek"]


@pytest.fixture(scope="module")
def clustered(synthetic, tmp_path_factory):
    """Each has hot pages, clustered cold pages and unprofiled rows."""
    folder = tmp_path_factory.mktemp("clustered")
    options = ("--hot-gib", 0.002, "--max-profiled-rows", 40_000, "--corpus", CALIBRATION)
    return {name: cluster(path, folder / path.name, *options) for name, path in synthetic.items()}


def assert_identical(original, paged, tokens, *options):
    expected = llama_cpp.logits(original, tokens, *options)
    assert np.isfinite(expected).all()
    assert (
        llama_cpp.logits(paged, tokens, *options, launcher=BRIDGE).tobytes() == expected.tobytes()
    )


def failure(*command):
    done = subprocess.run([*BRIDGE, *map(str, command)], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2, done.stderr
    return done.stderr


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (1, 2), (512, 1), (512, 2)])
def test_logits_are_bit_identical(synthetic, clustered, tokens, name, batch, threads):
    ids = tokens if batch > 1 else tokens[:64]
    assert_identical(synthetic[name], clustered[name], ids, "-b", batch, "-t", threads)


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_bit_identical_with_parallel_sequences(synthetic, clustered, tokens, name):
    assert_identical(synthetic[name], clustered[name], tokens[:192], "-s", 3, "-b", 48)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", ["auto", "none", "mmap", "mlock", "mmap+mlock", "dio", "lazy"])
def test_logits_are_bit_identical_in_each_load_mode(synthetic, clustered, tokens, name, mode):
    options = ("-z",) if mode == "lazy" else ("-l", mode)
    assert_identical(synthetic[name], clustered[name], tokens[:48], *options)


def test_an_fp8_tables_scale_is_applied_exactly_once(synthetic, clustered, tokens):
    assert open_model(clustered["qwen-fp8"]).tensors["per_layer_token_embd.scale"]
    assert_identical(synthetic["qwen-fp8"], clustered["qwen-fp8"], tokens[:64])


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q5_0", "Q4_0", "IQ4_XS", "IQ3_S"])
def test_every_kind_of_table_type_is_served(tokens, kind):
    run(
        "synth",
        "-o",
        "m.gguf",
        "--arch",
        "deepseek41",
        "--rows-per-head",
        3000,
        "--table-type",
        kind,
    )
    assert_identical("m.gguf", cluster("m.gguf"), tokens[:32])


@pytest.mark.parametrize("name", ["qwen", "deepseek"])
def test_trellis_rows_give_the_logits_of_the_same_rows_as_floats(synthetic, tokens, name):
    types = ("--table-type", "trellis2", "--hot-type", "trellis3", "--hot-gib", 0.002)
    paged = cluster(synthetic[name], "paged.gguf", *types, "--corpus", CALIBRATION)
    metadata, tensors = parts_of(synthetic[name])
    rows = floats(rows_by_the_document(paged))
    assert_identical(write_gguf("f.gguf", metadata, tensors | {TABLE: rows}), paged, tokens[:32])


@pytest.mark.parametrize("kind", ["trellis2", "trellis3"])
def test_a_trellis_table_gives_the_runners_logits(tokens, kind):
    paged, ids = cluster(FIXTURE, "paged.gguf", "--table-type", kind), np.array(tokens[:64])
    runner = Runner(open_model(paged))
    ours = runner.logits(runner.hidden(ids[None]))[0]
    assert np.abs(llama_cpp.logits(paged, ids, launcher=BRIDGE) - ours).max() < 1e-3
    assert np.abs(llama_cpp.logits(FIXTURE, ids) - ours).max() > 0.1


def test_a_flipped_bit_in_a_page_that_a_run_touches_stops_it(tokens):
    run("repack", FIXTURE, "--table-type", "trellis2", "--hot-gib", 0, "-o", "paged.gguf")
    model, ids = open_model(Path("paged.gguf")), np.array(tokens[:8], np.int32)
    table = open_table(model, geometry := read_geometry(model))
    page = paged_pages(table.index, table.paging)(rows_of(geometry, Hasher(geometry)(ids))[-1])[-1]
    flip(table.paths[1], 4096 * (page + 1) + 99, 1)
    ids.tofile("ids")
    said = failure(llama_cpp.probe(), "-m", model.path, "-i", "ids", "-q")
    assert re.search(rf"page {page} of \S*{table.paths[1].name} fails its checksum", said)


def test_a_sharded_trunk_behind_symlinks_is_served(synthetic, tokens):
    Path("store").mkdir()
    run(
        "split",
        FIXTURE,
        "--cluster-ngrams",
        "--max-size",
        "12M",
        "--hot-gib",
        0.002,
        "-o",
        "m.gguf",
    )
    run("split", "m.gguf", "--max-size", "9M", "-o", "store/s.gguf")
    for shard in Path("store").glob("*.gguf"):
        Path(shard.name).symlink_to(shard)
    assert_identical(FIXTURE, "s-00001-of-00002.gguf", tokens[:32])


def test_two_paged_models_and_ordinary_ones_are_each_right_in_one_process(
    synthetic, clustered, tokens
):
    # This ordinary model's table has exactly the stub's name, type and shape.
    metadata, tensors = parts_of(clustered["fixture"])
    for name in ("sizes", "offsets"):
        key = f"qwen4exp.ple.head_{'vocab_' * (name == 'sizes')}{name}"
        metadata[key] = metadata.pop(f"ggufkit.table.stub_{name}")
    kind, shape, _ = tensors[TABLE]
    rows = np.random.default_rng(0).normal(0, 0.05, shape[::-1]).astype(np.float32)
    plain = {key: value for key, value in metadata.items() if not key.startswith("ggufkit")}
    twin = write_gguf("twin.gguf", plain, tensors | {TABLE: (kind, shape, rows.tobytes())})

    loaded = [clustered["fixture"], twin, clustered["deepseek"], synthetic["qwen"]]
    originals = [FIXTURE, twin, synthetic["deepseek"], synthetic["qwen"]]
    together = llama_cpp.logits_of_each(loaded, tokens[:48], launcher=BRIDGE)
    for logits, original in zip(together, originals, strict=True):
        assert logits.tobytes() == llama_cpp.logits(original, tokens[:48]).tobytes()


def test_tools_that_would_copy_a_paged_model_stop(clustered):
    trunk = clustered["fixture"]
    assert "ggufkit quantize" in failure(llama_cpp.tool("quantize"), trunk, "q.gguf", "Q8_0")
    assert "ggufkit split" in failure(llama_cpp.tool("gguf-split"), "--split", trunk, "part")
    assert not any(path.stat().st_size for path in Path().iterdir())


def completion(model, *options):
    return [llama_cpp.tool("completion"), "-m", model, "-p", PROMPTS[0], "-n", "12", "--temp", "0",
            "-no-cnv", "--no-warmup", "-c", "256", *options]  # fmt: skip


def test_ple_on_a_paged_trunk_stops(clustered):
    only = {TABLE: parts_of(FIXTURE)[1][TABLE]}
    table = write_gguf("table.gguf", {"general.architecture": text("qwen4exp")}, only)
    assert "cannot take --ple" in failure(*completion(clustered["fixture"], "--ple", table))
    assert (
        subprocess.run(
            [*BRIDGE, *completion(FIXTURE, "--ple", table)], capture_output=True
        ).returncode
        == 0
    )


@pytest.mark.parametrize("damage", ["missing", "foreign", "short", "index"])
def test_a_bad_table_file_stops_the_process_by_name(clustered, damage):
    for path in (clustered["fixture"], *table_files(clustered["fixture"]).paths):
        shutil.copy(path, ".")
    hot, cold = table_files(FIXTURE.name).paths
    if damage == "missing":
        cold.unlink()
    elif damage == "foreign":
        shutil.copy(table_files(clustered["qwen"]).paths[1], cold)
    elif damage == "short":
        os.truncate(cold, 1 << 20)
    else:
        flip(hot, 4200)
    assert (hot if damage == "index" else cold).name in failure(*completion(FIXTURE.name))


def test_statistics_and_a_recording_describe_the_traffic(clustered, synthetic, tokens):
    tokens = tokens[np.append(True, (tokens[1:] != 0) | (tokens[:-1] != 0))]  # Two EOS are padding.
    for name in ("qwen", "deepseek"):
        tokens.tofile("tokens")
        np.save("tokens.npy", tokens)
        probe = [llama_cpp.probe(), "-i", "tokens", "-q", "-b", "100"]
        command = [*EXEC, clustered[name], "--stats", "--record", "seen", "--", *probe]
        stats = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        rows = {"qwen": 16, "deepseek": 48}[name] * len(tokens)
        assert re.search(rf"tokens +{len(tokens)}\n +rows served +{rows}\n +hot hits +[1-9]", stats)
        recording = "seen" if name == "qwen" else "seen.1"  # the first is never overwritten
        assert Path(recording).stat().st_mode & 0o077 == 0
        run("profile", synthetic[name], "--merge", recording, "-o", "recorded", "--force")
        run("profile", synthetic[name], "--corpus", "tokens.npy", "-o", "counted", "--force")
        recorded, counted = read_profile(Path("recorded")), read_profile(Path("counted"))
        ngrams = (b"".join(encode_profile(replace(p, experts=None))) for p in (recorded, counted))
        assert next(ngrams) == next(ngrams)
        assert recorded.experts.counts[0].sum() == 2 * len(tokens)


def test_llama_server_answers_concurrent_requests_with_the_originals_text(clustered):
    program = llama_cpp.tool("server")
    with server(program, "-m", FIXTURE) as running:
        expected = list(map(running.ask, PROMPTS))
    assert all(len(answer.split()) > 8 for answer in expected)
    with server(*EXEC, clustered["fixture"], "--stats", "--", program) as running:
        assert list(concurrent.futures.ThreadPoolExecutor(2).map(running.ask, PROMPTS)) == expected
    assert "rows served" in Path("server.log").read_text()
    with server(*BRIDGE, program, "--models-dir", clustered["fixture"].parent) as running:
        assert running.ask(PROMPTS[0], model=FIXTURE.stem) == expected[0]


def test_the_router_holds_no_table_and_survives_broken_models(clustered):
    Path("models").mkdir()
    for path in (clustered["fixture"], *table_files(clustered["fixture"]).paths):
        shutil.copy(path, "models")
    shutil.copy(clustered["qwen"], "models/no-table.gguf")
    metadata, tensors = parts_of(clustered["fixture"])
    write_gguf("models/newer.gguf", metadata | {"ggufkit.table.version": u32(99)}, tensors)
    write_gguf("models/damaged.gguf", metadata | {"ggufkit.table.id": text("?")}, tensors)

    command = (llama_cpp.tool("server"), "--models-dir", "models")
    with server(*EXEC, "--cache-gib", 0.0001, "--stats", "--", *command) as router:
        for name in ("no-table", "newer", "damaged"):
            with pytest.raises(OSError):
                router.ask(PROMPTS[0], model=name)
        assert len(router.ask(PROMPTS[0], model=FIXTURE.stem).split()) > 8
        own = Path("/proc", str(router.process.pid))
        assert re.search(r"VmLck:\s+0 kB", (own / "status").read_text())
        assert not [each for each in own.glob("fd/*") if ".ngram" in str(each.resolve())]
    log = Path("server.log").read_text()
    assert "is not beside it" in log and "in a cache of" in log
    assert "newer.gguf is in a newer version" in log and "damaged.gguf is damaged" in log


def test_a_table_is_shared_by_its_models_and_released_with_the_last(clustered, tokens):
    def files_left_open(model, launcher):
        output = llama_cpp.run_probe([model] * 2, tokens[:8], "-u", launcher=launcher).output
        return re.findall(r'"files": (\d+)', output)

    model = clustered["fixture"]
    stock, paged = files_left_open(FIXTURE, ()), files_left_open(model, BRIDGE)
    assert stock == paged and len(paged) == 2
    first, second = llama_cpp.logits_of_each([model] * 2, tokens[:8], launcher=BRIDGE)
    assert first.tobytes() == second.tobytes() == llama_cpp.logits(FIXTURE, tokens[:8]).tobytes()


def test_an_older_llama_cpp_runs_a_standard_model_and_says_what_a_paged_one_lacks(clustered):
    standard, older = with_changes(dense_parts()), llama_cpp.probe(older=True)
    expected = llama_cpp.run_probe([standard], range(8), program=older).files
    assert (
        llama_cpp.run_probe([standard], range(8), launcher=BRIDGE, program=older).files == expected
    )
    with pytest.raises(RuntimeError, match="ggml has no gguf_init_from_buffer"):
        llama_cpp.run_probe([clustered["fixture"]], range(8), launcher=BRIDGE, program=older)


def test_llama_cpp_python_loads_a_paged_model(clustered):
    script = (
        "import sys, llama_cpp; model = llama_cpp.Llama(sys.argv[1], verbose=False); "
        "print(model('It was a very', max_tokens=16, temperature=0)['choices'][0]['text'])"
    )

    def answer(*command):
        environment = os.environ | llama_cpp.python_binding()
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout

    expected = answer(sys.executable, "-c", script, FIXTURE)
    assert len(expected.split()) > 5
    for launcher in (BRIDGE, (*EXEC, "--cache-gib", "0.0001", "--")):
        assert answer(*launcher, sys.executable, "-c", script, clustered["fixture"]) == expected
