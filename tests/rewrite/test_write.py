"""Faults at every write, sync and rename."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit import system
from ggufkit.container import atomic
from ggufkit.container.model import open_model
from ggufkit.errors import GgufkitError
from ggufkit.table import pager
from ggufkit.table.model import files_of
from tests.helpers import (
    HELD_OUT,
    contents,
    floats,
    imatrix_for,
    moe_model,
    refusal,
    run,
    toy_model,
)

CALLS = [(system, "write_at"), (os, "fsync"), (os, "replace"), (os, "ftruncate"), (os, "link")]
JOB = ggufkit.Job(force=True, threads=1)


class Killed(BaseException):
    pass


def with_fault(monkeypatch, step, fault, work):
    """Fail the `step`th call. Return how many calls there were, or None if the fault struck."""
    counter = itertools.count()

    def faulty(real):
        def call(*arguments):
            number = next(counter)
            if number == step or (number > step and fault is Killed):
                raise fault(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        return call

    def dead(self, kind, *details):
        """A killed process deletes nothing, but the system closes its files and drops its lock."""
        if not kind:
            return tidy(self, kind, *details)
        for file in self._files.values():
            file.close()
        return self._lock.close()

    tidy = atomic.Transaction.__exit__
    with monkeypatch.context() as patch:
        for owner, name in CALLS:
            patch.setattr(owner, name, faulty(getattr(owner, name)))
        if fault is Killed:
            patch.setattr(atomic.Transaction, "__exit__", dead)
        try:
            work()
        except fault:
            return None
    return next(counter)


def loadable():
    """Return the bytes of the output's files, if they open as a model."""
    try:
        model = open_model(next(iter(sorted(Path("out").glob("m*.gguf"))), Path("none")))
        return {path.name: path.read_bytes() for path in files_of(model)}
    except GgufkitError:
        return None


@pytest.fixture
def plans(monkeypatch):
    """Two plans for one output: three shards, one of them linked, and two table files."""
    monkeypatch.setattr(pager, "MAX_CHUNK", 150_000)
    monkeypatch.setattr(pager, "MAX_REGION", 60_000)
    Path("out").mkdir()

    def plan(seed):
        toy = toy_model(f"toy{seed}.gguf", 700, seed=seed)
        size = open_model(toy).tensors["per_layer_token_embd.weight"].nbytes + 240
        run("split", toy, "--max-size", size, "-o", f"set{seed}.gguf")
        options = ggufkit.Options(
            cluster_ngrams=True, corpus=(HELD_OUT,), hot_gib=0.0001, max_profiled_rows=5000
        )
        return ggufkit.plan_repack(f"set{seed}-00001-of-00003.gguf", "out/m.gguf", options, JOB)

    return plan(0), plan(1)


def fresh(plan=None):
    shutil.rmtree("out")
    Path("out").mkdir()
    if plan:
        ggufkit.write(plan, JOB)
    return loadable(), contents("out")


@pytest.mark.parametrize(
    ("fault", "mode"),
    [
        pytest.param(*case, marks=() if case == (Killed, "force") else pytest.mark.long)
        for case in itertools.product(
            [Killed, KeyboardInterrupt, OSError], ["new", "force", "checkpoints"]
        )
    ],
)
@pytest.mark.posix
def test_after_any_fault_there_is_the_old_model_the_new_or_none_and_a_rerun_completes(
    plans, monkeypatch, fault, mode
):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # still counted, and faulted
    if mode == "checkpoints":
        monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", 0)
    (old, _), (new, whole) = fresh(plans[0]), fresh(plans[1])
    inputs, job = contents(".", "*.gguf"), ggufkit.Job(force=mode == "force", threads=1)
    for step in itertools.count():
        fresh(plans[0] if mode == "force" else None)
        calls = with_fault(monkeypatch, step, fault, lambda: ggufkit.write(plans[1], job))
        assert loadable() in (None, new, old if mode == "force" else None)
        if calls is None:
            ggufkit.write(plans[1], job)
        assert contents("out") == whole, step
        if calls is not None and calls <= step:
            break
    assert step > 30 and contents(".", "*.gguf") == inputs


def test_a_rerun_resumes_instead_of_starting_over(plans, monkeypatch):
    monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", 0)

    def write():
        ggufkit.write(plans[0], JOB)

    total = with_fault(monkeypatch, 10**6, Killed, write)
    fresh()
    assert with_fault(monkeypatch, total * 3 // 4, Killed, write) is None
    assert with_fault(monkeypatch, 10**6, Killed, write) < total // 2


def test_work_left_by_another_job_is_not_resumed(plans, monkeypatch):
    monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", 0)
    _, whole = fresh(plans[1])
    fresh()
    assert with_fault(monkeypatch, 60, Killed, lambda: ggufkit.write(plans[0], JOB)) is None
    ggufkit.write(plans[1], JOB)
    assert contents("out") == whole


def overwrite(path, data):
    """Replace a file's bytes in place, keeping its size and its modification time."""
    status = os.stat(path)
    Path(path).write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert os.stat(path).st_size == status.st_size


@pytest.mark.parametrize("swapped", ["moe.gguf", "imatrix.gguf"])
def test_an_input_swapped_for_one_of_its_size_and_time_starts_the_job_again(monkeypatch, swapped):
    monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", 0)
    Path("out").mkdir()
    model, random = moe_model(), np.random.default_rng(0)
    imatrix_for(model, sums=random.random)
    other = bytearray(Path(swapped).read_bytes())
    for tensor in open_model(Path(swapped)).tensors.values():
        if not tensor.name.endswith("counts"):
            other[tensor.offset : tensor.end] = floats(random.random(tensor.nbytes // 4))[2]

    def write():
        options = ggufkit.Options(type="Q4_K", imatrix="imatrix.gguf")
        ggufkit.write(ggufkit.plan_repack(model, "out/m.gguf", options, JOB), JOB)

    total = with_fault(monkeypatch, 10**6, Killed, write)
    fresh()
    assert with_fault(monkeypatch, total * 3 // 4, Killed, write) is None
    overwrite(swapped, other)
    write()
    resumed = contents("out")
    fresh()
    write()
    assert resumed == contents("out")


def test_a_short_job_that_fails_leaves_nothing(plans, monkeypatch):
    assert with_fault(monkeypatch, 5, OSError, lambda: ggufkit.write(plans[0], JOB)) is None
    assert not contents("out")


def test_two_runs_aimed_at_one_output_do_not_mix(toy):
    with atomic.Transaction(Path("out.manifest.json"), [Path("out.gguf")], "first") as first:
        first.open(Path("out.gguf")).write(b"mine", 0)
        assert "another ggufkit is writing" in refusal("merge", toy, "-o", "out.gguf")


def test_an_existing_output_needs_force(toy):
    run("merge", toy)
    assert "--force" in refusal("merge", toy)


def test_an_input_that_changes_meanwhile_stops_the_run(toy, monkeypatch):
    def touching(fd, data, offset):
        os.utime(toy, ns=(0, 0))
        return write_at(fd, data, offset)

    write_at = system.write_at
    monkeypatch.setattr(system, "write_at", touching)
    assert "changed while" in run("repack", toy, "--set", "a=b", code=2).stderr
    assert list(contents()) == ["toy.gguf"]
