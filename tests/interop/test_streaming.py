"""Streamed experts in unmodified llama.cpp. Every comparison is of raw logits."""

import concurrent.futures
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import ggufkit
import oracles
from benchmarks.common import drop_cache
from ggufkit.bridge.library import build_bridge
from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.experts.shape import experts_of
from ggufkit.table.profile import read_profile
from ggufkit.units import MIB
from oracles import llama_cpp, models
from tests.bridge.programs import compiled, sanitized
from tests.helpers import CALIBRATION, FIXTURE, cluster, parts_of, refusal, run, write_gguf
from tests.interop import expert_models
from tests.interop.one_program import one_program
from tests.interop.programs import EXEC, PROMPTS, free_port, server, use_software_gpu
from tests.interop.streaming import (
    MODES,
    assert_identical,
    assert_streamed,
    expert_bytes,
    figure,
    launcher,
)

each_mode = pytest.mark.parametrize("mode", MODES)
each_step = pytest.mark.parametrize("batch", [1, 7, 512])
each_thread_count = pytest.mark.parametrize("threads", [1, 2])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    names = ("fused", "with_biases", "uneven", "lora")
    made = {name: getattr(expert_models, name)(folder / f"{name}.gguf") for name in names}
    return made | {"paged": cluster(FIXTURE, folder / "paged.gguf", "--hot-gib", 0.002)}


def read_by_children():
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock * 512


@each_step
@each_thread_count
@pytest.mark.parametrize("kind", [pytest.param("BF16", marks=pytest.mark.slow), "Q4_K_M"])
def test_granite_gives_stocks_logits(tokens, kind, batch, threads):
    ids = tokens[: {1: 12, 7: 21, 512: 512}[batch]]
    assert_identical(models.quantized("granite", kind), ids, "-b", batch, "-t", threads)


@each_step
@each_thread_count
@pytest.mark.parametrize("name", ["paged", "fused", "with_biases", "uneven"])
def test_tiny_models_give_stocks_logits(tiny, tokens, name, batch, threads):
    ids, original = tokens if batch > 7 else tokens[:50], FIXTURE if name == "paged" else None
    assert_identical(tiny[name], ids, "-b", batch, "-t", threads, original=original)


def test_the_uneven_models_slabs_are_no_multiple_of_512_bytes(tiny):
    experts = experts_of(open_model(tiny["uneven"]))
    sizes = {size for block in experts.routed for size in experts.slabs(block)}
    assert len(sizes) == 4 and all(size % 512 for size in sizes)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3next", "qwen35moe", "deepseek"])
def test_other_architectures_give_stocks_logits(synthetic, tokens, name):
    model = synthetic.get(name) or models.tiny() / f"{name}.gguf"
    assert_identical(model, tokens[:40], "-b", 13)


def test_slabs_that_are_cut_among_many_threads_give_stocks_logits(tokens, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    model = models.quantized("granite", "Q4_K_M")
    assert_identical(model, tokens[:65], "-b", 64, "-t", 7, modes=["cache"])


@pytest.mark.parametrize("batch", [1, 32])
def test_a_cache_smaller_than_one_tokens_experts_serves(tiny, tokens, batch):
    granite = models.quantized("granite", "Q4_K_M")
    for model, share in ((granite, 0.002), (tiny["uneven"], 0.00001)):
        ids = tokens[: 4 if batch == 1 else batch]
        output = assert_identical(model, ids, "-b", batch, modes=["cache"], share=share)
        assert figure(output, "hit rate") < 5


def test_shards_in_another_folder_are_streamed(tiny, tokens):
    Path("slow").mkdir()
    machine = ("--ram-gib", 0.003, "--reserve-gib", 0, "--ctx", 16, "--cold-dir", "slow")
    run("split", tiny["uneven"], *machine, "--max-size", "900K", "-o", "s.gguf")
    assert len(list(Path("slow").iterdir())) > 1
    assert_identical(min(Path().glob("s-*.gguf")), tokens[:21], "-b", 7, original=tiny["uneven"])


def test_a_lora_on_the_experts_is_applied(tiny, tokens):
    model, options = tiny["uneven"], ("-b", 7, "-a", tiny["lora"])
    assert_identical(model, tokens[:21], *options)
    changed = llama_cpp.logits(model, tokens[:21], *options) - llama_cpp.logits(model, tokens[:21])
    assert np.abs(changed).max() > 0.1


@pytest.mark.parametrize(("batch", "share"), [(1, 0.3), (7, 0.00001), (64, 0.3)])
def test_two_contexts_run_at_once(tiny, tokens, batch, share):
    assert_identical(tiny["uneven"], tokens[:256], "-c", "-b", batch, "-t", 1, share=share)
    assert_identical(tiny["paged"], tokens[:64], "-c", "-b", batch, share=share, original=FIXTURE)


@each_mode
def test_a_model_that_is_freed_leaves_nothing_behind_and_loads_again(tiny, tokens, mode):
    granite = models.quantized("granite", "Q4_K_M")
    run("repack", FIXTURE, "--cluster-ngrams", "--corpus", CALIBRATION, "-o", "hot.gguf")
    options = (tokens[:8], "-u", "-n", "-b", 4)
    stock = llama_cpp.run_probe([granite, FIXTURE] * 2, *options)
    done = llama_cpp.run_probe(
        [granite, "hot.gguf"] * 2, *options, launcher=launcher(granite, mode)
    )
    assert bool(done.files == stock.files)
    assert done.output.count({"cache": "in a cache of", "hints": "with hints"}[mode]) == 4
    theirs, ours = (map(json.loads, re.findall(r"\{.*\}", e.output)) for e in (stock, done))
    for expected, held in zip(theirs, ours, strict=True):
        assert (held["files"], held["threads"]) == (expected["files"], expected["threads"])
        assert held["held"] < expected["held"] + 32 * MIB  # of a cache of 200


def test_two_models_share_one_budget(tiny, tokens):
    both, options = [tiny["uneven"], tiny["with_biases"]], (tokens[:8], "-n")
    done = llama_cpp.run_probe(both, *options, launcher=launcher(both[0], "cache"))
    assert bool(done.files == llama_cpp.run_probe(both, *options).files)
    assert done.output.count("in a cache of") == 1 and "memory is all taken" in done.output


@each_mode
def test_llama_server_answers_concurrent_requests_with_stocks_text(tiny, mode):
    program = llama_cpp.tool("server")
    with server(program, "-m", FIXTURE, "--no-repack") as stock:
        expected = list(map(stock.ask, PROMPTS))
    assert all(len(answer.split()) > 8 for answer in expected)
    with server(*EXEC, tiny["paged"], *launcher(FIXTURE, mode)[len(EXEC) :], program) as streamed:
        assert list(concurrent.futures.ThreadPoolExecutor(2).map(streamed.ask, PROMPTS)) == expected
    assert_streamed(Path("server.log").read_text(), mode)


@pytest.fixture
def second_device():
    port = free_port()
    command = [llama_cpp.BIN / llama_cpp.RPC_SERVER, "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        for _ in range(300):
            with socket.socket() as client:
                if not client.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        yield f"127.0.0.1:{port}"
        process.kill()


@pytest.mark.parametrize("batch", [1, 64])
def test_experts_kept_on_the_cpu_stream_beside_a_second_device(tiny, tokens, second_device, batch):
    options = ("-d", second_device, "-b", batch)
    granite = models.quantized("granite", "Q4_K_M")
    output = assert_identical(
        granite, tokens[: max(batch, 4)], *options, "-e", 12, modes=MODES[::-1]
    )
    assert batch > 1 or figure(output, "foreseen") > 0  # by routers that lie on the other device
    assert figure(output, "read") * figure(output, "tokens") < 2 * expert_bytes(granite) / MIB
    assert_identical(tiny["paged"], tokens[:64], *options, "-e", 2, original=FIXTURE)


@each_mode
def test_n_cpu_moe_streams_and_records_beside_a_second_device(second_device, mode):
    command = [llama_cpp.tool("completion"), "-m", FIXTURE, "-p", PROMPTS[0], "-n", "16", "-no-cnv"]
    command += ["--temp", "0", "--rpc", second_device, "-ngl", "99", "--n-cpu-moe", "2"]
    stock = subprocess.run([*command, "-nr"], capture_output=True, text=True, check=True)
    streaming = map(str, launcher(FIXTURE, mode, 0.3, "--record", "seen"))
    done = subprocess.run([*streaming, *command], capture_output=True, text=True, check=True)
    assert done.stdout == stock.stdout and len(stock.stdout.split()) > 8
    assert_streamed(done.stderr, mode)
    assert "only the experts that are mapped from a file are recorded" in done.stderr


@pytest.mark.parametrize("in_ram", ["gate|down", "up"])
def test_a_layer_that_is_split_between_devices_keeps_one_tensor_of_ids(
    tiny, second_device, monkeypatch, in_ram
):
    """llama.cpp's --fit makes such layers, and CUDA fuses gate and up only if they share ids."""
    monkeypatch.setenv("GGML_SCHED_DEBUG", "2")
    command = [llama_cpp.tool("completion"), "-m", tiny["uneven"], "-p", PROMPTS[0], "-n", 8, "-v"]
    command += ["--temp", 0, "-no-cnv", "--ignore-eos", "--no-repack", "--rpc", second_device]
    command += ["-ngl", 99, "--fit", "off", "-ot", f"ffn_({in_ram})_exps=CPU"]
    stock, cached, hinted = (
        subprocess.run([*map(str, (*each, *command))], capture_output=True, check=True)
        for each in ((), *(launcher(tiny["uneven"], mode) for mode in MODES))
    )
    assert stock.stdout == cached.stdout == hinted.stdout
    assert_streamed(cached.stderr.decode(errors="replace"), "cache")
    products = re.findall(
        r"\(MUL_MAT_ID\): +ffn_moe_(?:gate|up).*", hinted.stderr.decode("latin-1")
    )
    assert products and not any("ffn_moe_topk" in each for each in products)


def test_experts_that_a_gpus_own_cache_lacks_are_read_exactly(second_device):
    """Page faults would read ahead, into experts that the token does not use."""
    granite = models.quantized("granite", "Q4_K_M")
    command = [llama_cpp.tool("completion"), "-m", granite, "-p", "It", "-n", 1, "-c", 256]
    command += ["--temp", 0, "-no-cnv", "--rpc", second_device, "-cmoe", "--moe-cache-mib", 128]
    command += ["-ngl", 99, "--no-repack", "--no-warmup"]

    def text_of(*launcher):
        words = map(str, (*launcher, *command))
        return subprocess.run(list(words), capture_output=True, check=True).stdout

    expected, needed = text_of(), granite.stat().st_size - expert_bytes(granite) * 3 / 4
    drop_cache(granite)
    before = read_by_children()
    assert text_of(*launcher(granite, "hints")) == expected
    assert 0.9 * needed < read_by_children() - before < 1.4 * needed


@pytest.mark.parametrize(("batch", "cached"), [(1, True), (64, False)])
def test_a_batch_that_a_gpu_takes_gets_hints(tiny, tokens, monkeypatch, batch, cached):
    use_software_gpu(monkeypatch)
    model, options = tiny["uneven"], (tokens[:64], "-n", "-e", 2, "-b", batch)
    stock, hinted, done = (
        llama_cpp.run_probe([model], *options, launcher=each, program=llama_cpp.probe(older=True))
        for each in ((), launcher(model, "hints"), launcher(model, "cache"))
    )
    assert bool(stock.files == hinted.files == done.files)
    assert (float(re.search(r"\(([\d.]+) in use", done.output)[1]) > 0) == cached


@each_mode
def test_a_graph_that_only_just_holds_stocks_nodes_has_room_for_the_bridges(mode):
    granite = models.quantized("granite", "Q4_K_M")
    command = [llama_cpp.tool("completion"), "-m", granite, "-c", 256, "-p", "It was", "-n", 6]
    command += ["--temp", 0, "-no-cnv", "--no-repack", "-ctk", "q8_0"]
    command += ["--override-kv", "granitemoe.expert_used_count=int:10"]
    stock, done = (
        subprocess.run([*map(str, (*each, *command))], capture_output=True, text=True, check=True)
        for each in ((), launcher(granite, mode))
    )
    assert done.stdout == stock.stdout
    assert_streamed(done.stderr, mode)


def test_with_numa_threads_are_pinned_as_often_as_in_stock(tiny):
    source = Path(__file__).with_name("two_nodes.c")
    oracles.run("cc", "-shared", "-fPIC", source, "-o", library := Path("nodes.so").absolute())
    command = [llama_cpp.tool("completion"), "-m", tiny["uneven"], "-p", "It", "-n", 4, "-t", 2]
    command += ["--temp", 0, "--ignore-eos", "-no-cnv", "--no-repack", "--numa", "distribute"]
    variables = ggufkit.bridge_environment(stats=True, stream="cache", cache_bytes=250_000)
    variables["LD_PRELOAD"] += f":{library}"
    streamed = oracles.run("env", *map("=".join, variables.items()), *command)
    stock = oracles.run("env", f"LD_PRELOAD={library}", *command)
    assert_streamed(streamed, "cache")
    assert streamed.count("<pinned>") == stock.count("<pinned>") > 0


def test_a_recording_fills_the_cache_as_an_embedded_order_does_with_no_copy(tokens):
    granite, ids = models.quantized("granite", "Q4_K_M"), tokens[:24]
    llama_cpp.run_probe([granite], ids, "-b", 1, launcher=(*EXEC, "--record", "seen", "--"))
    run("profile", granite, "--merge", "seen", "-o", "seen.profile")
    rates = {}
    for name in ("", "seen", "seen.profile"):
        options = ("--cache-gib", 0.35, "--stats", *(("--profile", name) if name else ()))
        streaming = (*EXEC, granite, *options, "--")
        output = llama_cpp.run_probe([granite], ids, "-b", 1, "-p", 2, launcher=streaming).output
        rates[name] = figure(output, "hit rate")
        assert (figure(output, "warmed") > 300) == bool(name)
    assert (
        rates["seen"] == pytest.approx(rates["seen.profile"], abs=1)
        and rates["seen"] > rates[""] + 5
    )


def test_an_older_llama_cpp_streams_too(tokens):
    granite = models.quantized("granite", "Q4_K_M")
    assert_identical(granite, tokens[:41], "-b", 40, program=llama_cpp.probe(older=True))
    command = (llama_cpp.older_tool("completion"), "-p", "It was", "-n", 4, "-no-cnv")
    output = oracles.run(*EXEC, granite, "--cache-gib", 0.2, "--stats", "--", *command)
    assert_streamed(output, "cache")
    assert figure(output, "tokens") == 5  # and no warm-up, which there reads every expert


@pytest.mark.parametrize("options", [("-b", 1), ("-b", 40), ("-b", 7, "-c", "-t", 1)], ids=str)
def test_a_build_with_loadable_backends_and_no_openmp_streams_too(tiny, tokens, options):
    program = llama_cpp.modular_probe()
    linked = oracles.run("ldd", program, program.with_name("libggml-cpu.so"))
    assert "libggml-cpu.so.1" not in linked and "omp.so" not in linked
    granite = models.quantized("granite", "Q4_K_M")
    assert_identical(granite, tokens[:41], *options, program=program)
    assert_identical(tiny["paged"], tokens[:41], *options, original=FIXTURE, program=program)


@each_mode
def test_start_up_reads_only_what_the_first_token_needs(tokens, mode):
    granite = models.quantized("granite", "Q4_K_M")
    experts = expert_bytes(granite)
    needed = granite.stat().st_size - experts * 3 / 4
    drop_cache(granite)
    before = read_by_children()
    llama_cpp.run_probe([granite], tokens[:1], launcher=launcher(granite, mode))  # even without -n
    assert 0.9 * needed < read_by_children() - before < 1.25 * needed


def test_a_split_that_stock_llama_cpp_reads_whole_starts_lazily_by_its_printed_line():
    metadata, tensors = parts_of(FIXTURE)
    for name, (kind, shape, data) in tensors.items():
        if name.endswith(("_exps.weight", "ffn_gate_inp.weight")):
            tensors[name] = kind, (*shape[:-1], 64 * shape[-1]), 64 * data
    count = u32(64 * metadata["qwen4exp.expert_count"].decode())
    model = write_gguf("m.gguf", metadata | {"qwen4exp.expert_count": count}, tensors)
    said = run("split", model, "--ram-gib", 0.03, "--reserve-gib", 0, "--ctx", 16, "-o", "s.gguf")
    shards, experts = sorted(Path().glob("s-*.gguf")), expert_bytes(model)

    def read_at_start(*command):
        drop_cache(*shards)
        before = read_by_children()
        oracles.run(*command, "-p", "It", "-n", 1, "-c", 16, "-no-cnv")
        return read_by_children() - before

    program = llama_cpp.tool("completion")
    assert read_at_start(program, "-m", shards[0], "--lazy-mode", "on", "-nr") > experts
    printed = re.search(r"ggufkit exec (.* --) ", said.stdout)[1].split()
    assert read_at_start(*EXEC, *printed, program) < experts / 4


def test_the_one_llama_program_streams_if_it_is_shared_and_is_refused_if_not(tiny):
    shared, static = (
        one_program(Path("shared"), static=False),
        one_program(Path("own"), static=True),
    )
    with server(llama_cpp.tool("server"), "-m", FIXTURE, "--no-repack") as stock:
        expected = stock.ask(PROMPTS[0])
    options = (tiny["paged"], "--cache-gib", 0.0001, "--stats", "--")
    with server(*EXEC, *options, shared, "serve") as streamed:
        assert streamed.ask(PROMPTS[0]) == expected
    assert_streamed(log := Path("server.log").read_text(), "cache")
    assert "--no-warmup" in log and "rows served" in log
    assert "linked in statically" in refusal("exec", *options, static, "serve")


@pytest.mark.slow
def test_memory_stays_within_the_budget_over_a_long_run(tokens):
    granite, share = models.quantized("granite", "Q4_K_M"), 0.2

    def private(streaming):
        output = llama_cpp.run_probe(
            [granite], tokens, "-q", "-n", "-b", 3, launcher=streaming
        ).output
        return json.loads(re.search(r"\{.*\}", output)[0])["private"]

    beyond_stock = private(launcher(granite, "cache", share)) - private(())
    assert abs(beyond_stock - share * expert_bytes(granite)) < 8 * MIB


@each_mode
def test_a_file_that_is_cut_while_running_stops_the_process_by_name(tiny, mode):
    model = Path(shutil.copy(tiny["uneven"], "own.gguf"))
    with server(*launcher(model, mode), llama_cpp.tool("server"), "-m", model) as running:
        os.truncate(model, model.stat().st_size - expert_bytes(model) // 2)
        with pytest.raises(OSError):
            running.ask(PROMPTS[0])
        assert running.process.wait(30) == 2
    assert f"error: {model.absolute()} is cut off" in Path("server.log").read_text()


@pytest.mark.parametrize(
    ("lacking", "mode", "words"),
    [("direct", "hints", "cannot be read past the page cache"),
     ("asynchronous", "cache", "no asynchronous reads")],
)  # fmt: skip
def test_a_system_that_lacks_a_way_to_read_falls_back_and_says_so(
    tiny, tokens, lacking, mode, words
):
    model, options = tiny["uneven"], (tokens[:21], "-n", "-b", 7)
    limited = (compiled("without", Path.cwd()), lacking, *launcher(model, "cache"))
    done = llama_cpp.run_probe([model], *options, launcher=limited)
    assert bool(done.files == llama_cpp.run_probe([model], *options).files)
    assert words in done.output
    assert_streamed(done.output, mode)


def test_llama_imatrix_still_sees_the_experts_and_a_recording_has_its_counts():
    model = models.quantized("granite", "Q4_K_M")
    Path("text").write_text(CALIBRATION.read_text()[:1500])
    command = (llama_cpp.tool("imatrix"), "-m", model, "-f", "text", "-c", 128)
    oracles.run(*command, "-nr", "-o", "stock.gguf")
    output = oracles.run(
        *launcher(model, "cache", 0.3, "--record", "seen"), *command, "-o", "i.gguf"
    )
    assert "looks into its graphs" in output
    assert Path("i.gguf").read_bytes() == Path("stock.gguf").read_bytes()
    run("profile", model, "--imatrix", "stock.gguf", "-o", "theirs")
    run("profile", model, "--merge", "seen", "-o", "ours")
    theirs, ours = (read_profile(Path(name)).experts.counts for name in ("theirs", "ours"))
    assert np.array_equal(ours, theirs) and ours.sum() >= 256 * 24 * 8


def test_every_mode_records_the_same_and_the_order_made_from_it_warms_the_cache(tiny, tokens):
    model, counts = tiny["with_biases"], []  # the runner does not have its architecture
    for mode in (*MODES, "off"):
        recording = launcher(model, mode, 0.3, "--record", mode)
        llama_cpp.run_probe([model], tokens, "-n", "-b", 100, launcher=recording)
        run("profile", model, "--merge", mode, "-o", f"{mode}.profile")
        counts.append(read_profile(Path(f"{mode}.profile")).experts.counts)
    assert np.array_equal(counts[0], counts[1]) and np.array_equal(counts[0], counts[2])
    assert counts[0].sum() == len(tokens) * 3 * 3

    run("repack", model, "--profile", "off.profile", "-o", "ordered.gguf")
    cold, warm = (
        llama_cpp.run_probe([each], tokens[:1], "-p", 2, launcher=launcher(each, "cache", 9)).output
        for each in (model, "ordered.gguf")
    )
    assert (figure(cold, "hit rate"), figure(cold, "warmed")) == (0, 0)
    assert figure(warm, "hit rate") == 100 and figure(warm, "warmed") > 0


def test_recording_a_model_that_fits_changes_no_logits(tokens):
    granite = models.quantized("granite", "Q4_K_M")  # which llama.cpp repacks
    recorded = llama_cpp.logits(granite, tokens[:8], launcher=(*EXEC, "--record", "seen", "--"))
    assert recorded.tobytes() == llama_cpp.logits(granite, tokens[:8]).tobytes()
    assert "Counted 1,536 picks" in run("profile", granite, "--merge", "seen", "-o", "p").stdout


@pytest.mark.parametrize(("sanitizers", "threads"), [("address,undefined", 2), ("thread", 1)])
def test_the_whole_bridge_is_clean_under_the_sanitizers(
    tiny, tokens, monkeypatch, sanitizers, threads
):
    """ThreadSanitizer cannot see OpenMP's barriers, so there each context has one thread."""
    program = llama_cpp.probe(sanitizers=sanitizers)
    monkeypatch.setenv("CC", " ".join(("cc", *sanitized(sanitizers))))
    monkeypatch.setenv("GGUFKIT_BRIDGE", str(build_bridge("sanitized")))
    runtime = oracles.run("cc", f"-print-file-name=lib{sanitizers[0]}san.so").strip()
    run("profile", FIXTURE, "--corpus", CALIBRATION, "--experts", "--expert-tokens", 64, "-o", "p")
    ordered = cluster(FIXTURE, "ordered.gguf", "--profile", "p")
    for mode, batch in (("cache", 1), ("cache", 16), ("hints", 16)):
        options = (tokens[:32], "-c", "-u", "-n", "-b", batch, "-t", threads)
        variables = ggufkit.bridge_environment(
            stats=True, record=Path("seen"), stream=mode, cache_bytes=250_000
        )
        variables["LD_PRELOAD"] = f"{runtime}:{variables['LD_PRELOAD']}"
        streaming = ("env", *(f"{name}={value}" for name, value in variables.items()))
        done = llama_cpp.run_probe(
            [ordered, tiny["uneven"]], *options, launcher=streaming, program=program
        )
        assert "Sanitizer" not in done.output
        assert_streamed(done.output, mode)
        assert bool(done.files == llama_cpp.run_probe([FIXTURE, tiny["uneven"]], *options).files)
