"""The cache of experts by itself, under the sanitizers. slabs.c checks the bytes that it gets."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest

from ggufkit import hardware
from ggufkit.units import GIB, MIB
from tests.bridge.programs import CACHE_SOURCES, compiled, sanitized
from tests.helpers import put

pytestmark = pytest.mark.posix

ONE_SLAB_OF_EACH_SIZE = 16384 + 20480


@pytest.fixture(
    scope="module", params=["address,undefined", pytest.param("thread", marks=pytest.mark.long)]
)
def play(request, tmp_path_factory):
    """Run slabs.c, and return its statistics or its error message."""
    folder = tmp_path_factory.mktemp("cache")
    program = compiled(
        "slabs", folder, "linux/system", *CACHE_SOURCES, flags=sanitized(request.param)
    )
    without = compiled("without", folder)

    def play(budget, scene, threads=1, file=folder / "slabs.bin", lacking=None):
        launcher = (without, lacking) if lacking else ()
        command = map(str, (*launcher, program, file, budget, scene, threads))
        done = subprocess.run(list(command), capture_output=True, text=True, timeout=200)
        assert done.returncode in (0, 3), done.stderr
        pairs = (word.split("=") for word in done.stdout.split())
        return done.stderr if done.returncode else {name: int(n) for name, n in pairs}

    play(1, "write")
    play.file = folder / "slabs.bin"
    return play


@pytest.mark.parametrize(
    ("budget", "threads"),
    [
        (0.3, 4),
        (1, 2),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [(0, 4), (0.01, 4), (0.3, 1)]),
    ],
)
def test_every_slab_is_right_and_memory_stays_within_the_budget(play, budget, threads):
    figures = play(budget, "mixed", threads)
    assert 0 < figures["held"] <= max(figures["budget"], ONE_SLAB_OF_EACH_SIZE)
    assert figures["fallback"] == 0


def test_threads_read_where_the_kernel_has_no_asynchronous_call(play):
    assert play(0.1, "mixed", 3, lacking="asynchronous")["fallback"] == errno.ENOSYS


def test_prompts_do_not_flush_what_decoding_needs(play):
    assert play(0.3, "prompts")["resumed"] == 0


def test_guesses_that_are_right_are_read_ahead_and_those_that_never_are_stay_unread(play):
    figures = play(0.3, "right")
    assert figures["foreseen"] > 0 == figures["wasted"]


@pytest.mark.long
def test_guessing_pauses_for_ever_longer_while_it_is_wrong(play):
    figures = play(0.3, "wrong")
    assert figures["rounds"] == 2 * 256  # of 1,100, with pauses of 256 and 512
    assert figures["foreseen"] == figures["wasted"] == 0


@pytest.mark.long
def test_an_idle_cache_yields_to_what_others_map_and_a_busy_one_does_not(play):
    put("proc/meminfo", "")
    figures = play(0.5, "yielding")
    assert figures["idle"] <= 0.1 * figures["budget"] < 0.8 * figures["budget"] < figures["busy"]


def test_the_fill_order_is_read_before_it_is_needed(play):
    figures = play(0.3, "warm")
    assert figures["warmed"] > 0.7 * figures["budget"]
    assert figures["wanted"] > figures["missed"] == 0


@pytest.mark.parametrize("lacking", [None, "asynchronous"])
@pytest.mark.parametrize(
    ("scene", "words"), [("cut", "is cut off"), ("unreadable", "cannot be read: Bad file")]
)
def test_a_short_or_failed_read_names_the_file(play, scene, words, lacking):
    shutil.copy(play.file, "own.bin")
    assert f"own.bin {words}" in play(0.3, scene, file="own.bin", lacking=lacking)


@pytest.mark.parametrize("version", [1, 2, "high"])
def test_the_cache_follows_the_free_memory_which_a_container_limits(play, version, monkeypatch):
    put("proc/meminfo", f"MemAvailable: {GIB >> 10} kB\n")
    put("container/proc/meminfo", f"MemTotal: 1 kB\nMemAvailable: {8 * GIB >> 10} kB\n")
    group, limit, usage, total = {
        1: ("7:memory:/a/b", "memory/a/memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        2: ("0::/a/b", "a/memory.max", "memory.current", ""),
        "high": ("0::/a/b", "a/memory.high", "memory.current", ""),
    }[version]
    limit = Path("container/sys/fs/cgroup", limit)
    put("container/proc/self/cgroup", f"3:cpu:/c\n{group}\n")
    put(limit, f"{GIB}\n")
    put(limit.parent / "b" / limit.name, "max\n" if version != 1 else f"{2**63 - 4096}\n")
    put(limit.with_name(usage), f"{900 * MIB}\n")
    cached = f"anon 5\n{total}inactive_file {100 * MIB}\n{total}active_file {200 * MIB}\n"
    put(limit.with_name("memory.stat"), cached)

    figures = play(0.5, "governed")
    assert min(figures["roomy"], figures["again"]) >= 0.89 * figures["budget"]
    assert figures["short"] <= 0.1 * figures["budget"] and figures["shrinks"] == 1
    monkeypatch.setattr(hardware, "PROC", Path("container/proc"))
    monkeypatch.setattr(hardware, "SYS", Path("container/sys"))
    assert figures["available"] == hardware.available_ram() == (1024 - 600) * MIB
