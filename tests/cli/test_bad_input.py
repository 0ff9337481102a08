"""What users of other GGUF tools have reported, given to every command that reads a model."""

import collections
import errno
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from ggufkit import system
from ggufkit.cli.main import COMMANDS
from ggufkit.container.model import open_model
from tests.helpers import (
    FIXTURE,
    HELD_OUT,
    imatrix_for,
    listing,
    moe_model,
    patch,
    refusal,
    run,
)  # fmt: skip

SHORT = ("--tokens", 16)
ARGUMENTS = {
    "inspect": (),
    "plan": ("--ram-gib", 8),
    "profile": ("--corpus", HELD_OUT, "-o", "out"),
    "repack": ("--set", "general.name=x", "-o", "out"),
    "quantize": ("Q8_0", "-o", "out"),
    "split": ("--ram-gib", 8, "-o", "out"),
    "merge": ("-o", "out"),
    "restore": ("-o", "out"),
    "verify": SHORT,
    "validate": (),
    "generate": ("-p", "It", "-n", 1),
    "exec": ("--print-env",),
    "bench": ("--text", HELD_OUT, *SHORT),
    "pin": ("--ram-gib", 8, "--warm"),
    "export": ("--format", "json", "-o", "out"),
    "report": ("-o", "out"),
}
GATES = ("verify", "validate")
WRITERS = [name for name, words in ARGUMENTS.items() if "-o" in words and name != "restore"]
each_command = pytest.mark.parametrize("command", ARGUMENTS)


def words_for(command, *model):
    return command, *[FIXTURE] * (command == "verify"), *model, *ARGUMENTS[command]


def complaint(command, *model):
    """To a gate an unreadable artifact is a defect, and to the others unusable input."""
    if command not in GATES:
        return refusal(*words_for(command, *model))
    before, output = listing(), run(*words_for(command, *model), code=1).stdout
    assert listing() == before
    return output


def test_no_command_is_left_out():
    assert set(ARGUMENTS) == set(COMMANDS) - {"synth"}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The fixture with expert counts: as one file, and in shards."""
    folder = tmp_path_factory.mktemp("sound")
    imatrix = imatrix_for(FIXTURE, folder / "counts", counts=np.arange(8) * 999)
    run("repack", FIXTURE, "--imatrix", imatrix, "-o", folder / "one.gguf")
    run("split", folder / "one.gguf", "--ram-gib", 8, "-o", folder / "set.gguf")
    return folder


def shards_of(sound):
    for path in sound.glob("set*"):
        Path(path.name).symlink_to(path)
    return sorted(Path().glob("set-*.gguf"))


def edited(old, new):
    data = moe_model("m.gguf").read_bytes()
    assert data.count(old) == 1
    return data.replace(old, new)


def entry(type_id, offset):
    """Of the second tensor of `moe_model`."""
    return b"blk.0.attn_q.weight" + struct.pack("<I2QIQ", 2, 64, 64, type_id, offset)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 29098403430\n"
NOT_MODELS = {
    "lfs pointer": (lambda: LFS, "Git LFS pointer, not the model (27.1 GiB). Run: git lfs pull"),
    "html": (lambda: b"\n<!DOCTYPE html><html>", "is a web page"),
    "ggjt": (lambda: b"tjgg\3\0\0\0" + bytes(99), "old GGML/GGJT format"),
    "safetensors": (lambda: struct.pack("<Q", 9) + b'{"a": {}}', "is a safetensors file"),
    "empty": (lambda: b"", "is empty"),
    "cut off": (
        lambda: moe_model("m.gguf").read_bytes()[:99_999],
        "99,999 bytes, and it should have 4,",
    ),
    "cut in its header": (lambda: moe_model("m.gguf").read_bytes()[:200], "ends inside its header"),
    "zeros": (lambda: bytes(4096) + b"data", "unfinished write"),
    "big-endian": (lambda: b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    "wrong size": (
        lambda: edited(entry(0, 12800), entry(1, 12800)),
        "blk.0.attn_q.weight takes 8,192",
    ),
    "overlap": (
        lambda: edited(entry(0, 12800), entry(0, 6400)),
        "overlaps the next tensor. This may be a fork",
    ),
}


@each_command
@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_that_is_no_sound_model_is_named_for_what_it_is(command, kind):
    make, words = NOT_MODELS[kind]
    Path("m.gguf").write_bytes(make())
    if kind == "cut off" and command in ("inspect", "plan"):  # which need only its header
        message, words = run(*words_for(command, "m.gguf")).stderr, "cut off, at 97.7 KiB of 4."
    else:
        message = complaint(command, "m.gguf")
    assert "m.gguf" in message and words in message


@each_command
def test_joined_shards_and_unjoined_pieces_are_told_apart(command, sound):
    Path("cat.gguf").write_bytes(b"".join(path.read_bytes() for path in shards_of(sound)[:2]))
    assert "joined with cat" in complaint(command, "cat.gguf")
    Path("big.gguf.part1of2").write_bytes(FIXTURE.read_bytes()[:99_999])
    assert "cat big.gguf.part* > big.gguf" in complaint(command, "big.gguf.part1of2")
    assert "Join the pieces" in refusal(*words_for(command, "big.gguf"))


@each_command
def test_missing_or_renamed_shards_are_all_listed(command, sound):
    shards = shards_of(sound)
    shards[1].unlink()
    message = complaint(command, shards[0])
    assert all(shard.name in message for shard in shards) and f"Missing: {shards[1]}" in message
    shards[0].rename("new.gguf")
    assert "renamed. Expected: new-00001-of-00003.gguf, new-00002" in complaint(command, "new.gguf")


@each_command
def test_a_later_shard_and_a_glob_stand_for_the_set(command, sound):
    shards = shards_of(sound)  # and they are symlinks, as in the Hugging Face cache
    more = ("--force",) if "-o" in ARGUMENTS[command] else ()
    for named in (shards[1:2], shards):
        run(*words_for(command, *named), *more)


@each_command
def test_a_cache_symlink_and_a_blob_with_no_extension_work(command, sound):
    for folder in ("blobs", "snapshots"):
        Path(folder).mkdir()
    blob = Path(shutil.copy(sound / "one.gguf", "blobs/sha256-4f1c"))
    Path("snapshots/one.gguf").symlink_to("../blobs/sha256-4f1c")
    shutil.copy(sound / "one.manifest.json", "snapshots")
    run(*words_for(command, "snapshots/one.gguf"))
    if command == "restore":
        assert "no manifest" in refusal(*words_for(command, blob))
    else:
        run(*words_for(command, blob), *["--force"] * ("-o" in ARGUMENTS[command]))


@pytest.mark.parametrize("command", WRITERS)
def test_an_output_that_is_an_input_or_lies_below_a_file_is_refused(command, sound):
    Path("m.gguf").symlink_to(shutil.copy(sound / "one.gguf", "real.gguf"))
    words = words_for(command, "m.gguf")[:-1]
    for name in ("m.gguf", "real.gguf"):
        assert "is an input" in refusal(*words, name, "--force")
    assert "real.gguf is no folder" in refusal(*words, "real.gguf/out")


@pytest.mark.parametrize("command", [*WRITERS, "restore"])
def test_a_full_disk_leaves_no_output(command, sound, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(system, "write_at", full)
    words = words_for(command, sound / "one.gguf")
    links = ("--link", "copy") if command in ("merge", "restore") else ()
    assert "Free some space" in run(*words, *links, code=2).stderr
    assert not [path for path in Path().rglob("*") if path.is_file()]
    if command not in ("profile", "export", "report"):  # whose sizes are small, and not known
        usage = collections.namedtuple("usage", "free")(1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        assert "has 1000 B free" in refusal(*words, *links)


@each_command
def test_a_forks_type_is_copied_or_refused_but_never_decoded(command, sound):
    shutil.copy(sound / "one.gguf", "fork.gguf")
    name = b"blk.0.ssm_out.weight"
    patch("fork.gguf", Path("fork.gguf").read_bytes().index(name) + len(name) + 20, bytes([144]))
    if command in ("generate", "restore", "verify"):
        words = "no manifest" if command == "restore" else "type 144"
        assert words in complaint(command, "fork.gguf")
        return
    run(*words_for(command, "fork.gguf"))
    for path in Path().glob("out*" if command in ("repack", "quantize", "split", "merge") else "-"):
        if path.suffix != ".json":
            assert "type 144" in run("inspect", path, "--tensors").stdout


@pytest.mark.parametrize("command", ["quantize", "repack", "split", *GATES])
def test_nan_scales_in_one_expert_are_named_by_all_that_decode_it(command):
    run("quantize", FIXTURE, "Q4_0", "-o", "q.gguf")
    tensor = open_model(Path("q.gguf")).tensors["blk.1.ffn_up_exps.weight"]
    patch("q.gguf", tensor.offset + 3 * tensor.nbytes // 8, b"\x00\x7e")
    types = () if command in GATES else ("--tensor-type", "ffn_up_exps=F32")
    output = run(*words_for(command, "q.gguf"), *types, code=1 if command in GATES else 2).output
    assert "blk.1.ffn_up_exps.weight, expert 3" in output and not list(Path().glob("*out*"))


@pytest.mark.parametrize(
    "command", ["plan", "profile", "repack", "quantize", "split", "pin", "export", "report"]
)
def test_an_imatrix_with_zeros_or_from_another_model_is_refused_first(command):
    zeros = imatrix_for(FIXTURE, "zeros", sums=np.zeros)
    assert "only zeros" in refusal(*words_for(command, FIXTURE), "--imatrix", zeros)
    foreign = imatrix_for(moe_model(), "foreign")
    assert "another model" in refusal(*words_for(command, FIXTURE), "--imatrix", foreign)
