"""Seeded damage to everything that gets parsed. GGUFKIT_FUZZ=20 runs twenty times as many cases.

Whatever the bytes, a command ends in a result or in one line that is not a bug report. The C reader
is fuzzed in tests/bridge.
"""

import json
import os
import random
import struct
from pathlib import Path

import pytest
from click.testing import CliRunner

from ggufkit.cli.main import cli
from ggufkit.compression import zstd
from ggufkit.container.header import read_header
from ggufkit.container.metadata import INTEGER_KINDS, Kind, Value, text
from ggufkit.errors import GgufkitError
from tests.calibrate.test_profiles import trace_bytes
from tests.helpers import (
    FIXTURE,
    HELD_OUT,
    cluster,
    csv_trace,
    moe_model,
    parts_of,
    run,
    skewed_picks,
    table_files,
    write_gguf,
)  # fmt: skip

pytestmark = pytest.mark.long
SCALE = int(os.environ.get("GGUFKIT_FUZZ", 1))
NUMBERS = [0, 1, 2, 3, 255, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
OUT = ("-o", "out", "--force")


def outcome(*words):
    result = CliRunner().invoke(cli, ["--debug", *map(str, words)])
    if result.exception and not isinstance(result.exception, SystemExit):
        if not isinstance(result.exception, GgufkitError):
            raise result.exception
        return 2
    return result.exit_code


def mutants(data, count, within=None):
    chance = random.Random(len(data))
    for _ in range(count * SCALE):
        mutant = bytearray(data)
        for _ in range(chance.choice([1, 1, 2, 4])):
            at, size = (
                chance.randrange(min(within or len(data), len(mutant))),
                chance.choice([1, 4, 8]),
            )
            if chance.random() < 0.5:
                mutant[at] ^= 1 << chance.randrange(8)
            else:
                mutant[at : at + size] = struct.pack("<Q", chance.choice(NUMBERS))[:size]
        yield bytes(mutant[: chance.randrange(len(mutant))] if chance.random() < 0.05 else mutant)


def json_mutants(document, count):
    """One value anywhere in the document becomes another kind of thing."""
    chance = random.Random(0)
    for _ in range(count * SCALE):
        copy = holder = json.loads(json.dumps(document))
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and chance.random() < 0.8):
                break
            holder = holder[key]
        holder[key] = chance.choice(
            [None, -1, 0, 1e308, float("nan"), 2**70, "", "x", [], {}, [[]], True]
        )
        yield json.dumps(copy)


def profiled_moe():
    run("profile", moe_model(widths=(2, 2, 2)), "--trace", csv_trace(skewed_picks(200)), "-o", "p")
    return "moe.gguf"


def test_headers():
    run("repack", profiled_moe(), "--profile", "p", "-o", "m.gguf")
    results = set()
    for mutant in mutants(Path("m.gguf").read_bytes(), 120, read_header(Path("m.gguf")).size):
        Path("x.gguf").write_bytes(mutant)
        for words in (
            ("inspect", "--keys"),
            ("plan", "--ram-gib=8"),
            ("validate",),
            ("quantize", "Q8_0", *OUT),
        ):
            results.add(outcome(words[0], "x.gguf", *words[1:]))
    assert results == {0, 1, 2}


def test_keys_of_a_model_that_runs():
    run("profile", FIXTURE, "--corpus", HELD_OUT, "--experts", "--expert-tokens", 64, "-o", "p")
    small = ("--profile", "p", "--table-type", "int4", "--type", "int4")
    metadata, tensors = parts_of(cluster(FIXTURE, "m.gguf", *small))
    chance, results = random.Random(0), set()
    for _ in range(40 * SCALE):
        key = chance.choice([key for key in metadata if not key.startswith("general.")])
        old, number = metadata[key], chance.choice(NUMBERS[:9])
        new = chance.choice(
            [None, text("x"), Value.array(Kind.U64, [number] * chance.choice([0, 1, 16]))]
        )
        if old.kind in INTEGER_KINDS and chance.random() < 0.8:
            new = Value.of(Kind.U32, number)
        write_gguf("x.gguf", {k: v for k, v in (metadata | {key: new}).items() if v}, tensors)
        for words in (
            ("inspect",),
            ("plan", "--ram-gib=8"),
            ("validate",),
            ("generate", "-pIt", "-n1"),
        ):
            print(key, new and new.brief(), words)
            results.add(outcome(words[0], "x.gguf", *words[1:]))
    assert results == {0, 1, 2}


def test_ngram_profiles(toy):
    Path("short.txt").write_text(HELD_OUT.read_text()[:300])
    run("profile", toy, "--corpus", "short.txt", "-o", "p")
    plain, results = zstd.decompress(Path("p").read_bytes()), set()
    for mutant in mutants(plain, 60):
        Path("x").write_bytes(zstd.compress(mutant))
        results.add(outcome("profile", toy, "--merge", "x", *OUT))
        results.add(
            outcome(
                "repack",
                toy,
                "--cluster-ngrams",
                "--profile",
                "x",
                "--text",
                "short.txt",
                "--dry-run",
            )
        )
    assert results == {0, 2}


def test_expert_profiles():
    model, results = profiled_moe(), set()
    for facts in json_mutants(json.loads(zstd.decompress(Path("p").read_bytes())[16:]), 150):
        Path("x").write_bytes(
            zstd.compress(struct.pack("<8sII", b"GKPROFIL", 1, len(facts)) + facts.encode())
        )
        results.add(outcome("plan", model, "--profile", "x", "--ram-gib=0.0001", "--reserve-gib=0"))
        results.add(outcome("export", model, "--profile", "x", "--format=csv", *OUT))
    assert results == {0, 2}


@pytest.mark.parametrize("form", ["mct1", "strata", "csv"])
def test_traces(form):
    model, results = moe_model(widths=(2, 2, 2)), set()
    for mutant in mutants(trace_bytes(form)[:600], 100):
        Path("x").write_bytes(mutant)
        results.add(outcome("profile", model, "--trace", "x", "--dry-run", *OUT))
    assert results == {0, 2}


def test_a_damaged_index_is_never_taken_for_sound(toy, paged):
    Path("out.manifest.json").unlink()
    hot = table_files(paged).headers[0]
    sound = hot.path.read_bytes()
    for mutant in mutants(sound, 40, within=hot.tensors[2].offset + 4096):
        hot.path.write_bytes(mutant)
        assert outcome("verify", toy, paged, "--skip", "behaviour") == (mutant != sound)
        if outcome("repack", paged, "--hot-gib", 1, "-o", "again.gguf", "--force") == 0:
            assert outcome("verify", toy, "again.gguf", "--skip", "behaviour") == 0


def test_manifests(toy, paged):
    manifest, results = Path("out.manifest.json"), set()
    for mutant in json_mutants(json.loads(manifest.read_text()), 80):
        manifest.write_text(mutant)
        for words in (("inspect",), ("restore", "--check"), ("validate",), ("merge", *OUT)):
            results.add(outcome(words[0], paged, *words[1:]))
        results.add(outcome("verify", toy, paged, "--skip=data"))
    assert results == {0, 1, 2}


def test_embedded_plans():
    run("split", moe_model(widths=(2, 2)), "--ram-gib", 8, "-o", "cut.gguf")
    run("merge", *Path().glob("cut-*"), "-o", "m.gguf")
    (metadata, tensors), results = parts_of("m.gguf"), set()
    plan = json.loads(metadata["ggufkit.plan"].decode())
    for mutant in json_mutants({key: plan[key] for key in ("version", "machine")}, 100):
        write_gguf("x.gguf", metadata | {"ggufkit.plan": text(mutant)}, tensors)
        results |= {outcome("pin", "x.gguf", "--warm"), outcome("inspect", "x.gguf")}
    assert results == {0, 2}
