"""Ask the user's llama.cpp which devices it will use, and what a command will allocate.

The command itself is started, so every flag, variable and config file that it knows counts. The
bridge keeps it from reading weights and from computing, and reports its buffers: bridge/survey.h
says how. That takes about as long as loading a model that is already in memory.
"""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit import hardware, system
from ggufkit.bridge.library import bridge_environment
from ggufkit.container.header import encode_header
from ggufkit.container.metadata import text
from ggufkit.errors import BridgeError
from ggufkit.llamacpp.flags import Command
from ggufkit.units import MIB

_DISCRETE, _INTEGRATED = 1, 2  # values of ggml_backend_dev_type
_LOOPBACK = ("--host", "127.0.0.1", "--port", "0")  # so that no client reaches such a server
_NO_DOWNLOADS = {"LLAMA_ARG_OFFLINE": "1", "LLAMA_OFFLINE": "1"}  # for new builds, and for older
_POLL_SECONDS, _IDLE_SECONDS, _MAX_SECONDS = 0.02, 2.0, 180.0


@dataclass(frozen=True)
class Device:
    name: str  # such as CUDA0
    memory: int  # bytes
    integrated: bool | None  # whether that memory is part of the RAM; None if the build cannot say


@dataclass(frozen=True)
class Allocation:
    """What a command allocates, in bytes. All but `gpu` is RAM, an integrated GPU's included."""

    experts: int  # those that are mapped from a file, and so can be streamed
    weights: int  # the others of the model, a draft model, a projector and LoRAs, less the table
    context: int  # KV caches, recurrent states and outputs
    compute: int
    gpu: int  # all that is on discrete GPUs


@dataclass(frozen=True)
class DeviceList:
    devices: list[Device]  # all that the build has, of which it may use fewer
    has_bridge: bool  # whether the bridge got into the program, so that it can be surveyed

    @property
    def is_unified(self) -> bool:
        """Whether it will use an integrated GPU, which it does only if there is no other."""
        return bool(self.devices) and all(device.integrated for device in self.devices)


def list_devices(program: Sequence[str]) -> DeviceList | None:
    """Return a program's GPUs, or None if it has no --list-devices."""
    output, findings = _ask([*program, "--list-devices"], {})
    if "Available devices" not in output:
        return None
    types = {name: int(kind) for kind, name in re.findall(r"^device (\d+) (.*)", findings, re.M)}
    devices = [
        Device(name, int(mib) * MIB, types[name] == _INTEGRATED if name in types else None)
        for name, mib in re.findall(r"^ +(\S+): .* \((\d+) MiB, \d+ MiB free\)", output, re.M)
        if int(mib) and types.get(name, _DISCRETE) in (_DISCRETE, _INTEGRATED)
    ]
    return DeviceList(devices, bool(findings))


def devices_in_use(server: Sequence[str], devices: Sequence[Device]) -> list[Device]:
    """Return those of a server's GPUs that it would put a model on.

    It drops an integrated GPU beside a discrete one, a card that a second backend lists, and those
    that its settings exclude. It logs its choice even for a model that it then fails to load.
    """
    with tempfile.TemporaryDirectory() as scratch:
        empty = Path(scratch, "empty.gguf")
        empty.write_bytes(encode_header({"general.architecture": text("llama")}, []))
        output, _ = _ask([*server, "-m", str(empty), "--verbose", *_LOOPBACK], {})
    if "loaded meta data" not in output:  # It did not get that far, so only one is certain.
        return [min(devices, key=lambda device: bool(device.integrated))]
    used = re.findall(r"using device (\S+) \(.*MiB free", output)
    return [device for device in devices if device.name in used]


def allocation_of(command: Command, variables: Mapping[str, str]) -> Allocation | None:
    """Survey a command of a program that the bridge gets into. Return None if it does not start."""
    if any(map(_is_pipe, command.argv[1:])):  # The real run would find it empty.
        return None
    # A projector allocates its compute buffer in the warm-up, or else at the first image.
    more = ["--warmup", *(_LOOPBACK if command.program == "llama-server" else ())]
    _, findings = _ask([*command.argv, *more], variables)
    reports = re.findall(r"^memory ([\d ]+)\n", findings, re.M)
    return Allocation(*map(int, reports[-1].split())) if reports else None


def _is_pipe(word: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return Path(word).is_fifo()
    return False


def _ask(argv: Sequence[str], variables: Mapping[str, str]) -> tuple[str, str]:
    """Run a command as a survey, and return its output and the bridge's findings, if any."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        report = Path(scratch, "survey")
        environment = {**os.environ, **variables, **_NO_DOWNLOADS}
        with contextlib.suppress(BridgeError):
            environment |= bridge_environment() | {"GGUFKIT_SURVEY": str(report)}
        environment.pop("GGUFKIT_RECORD", None)
        least_ram = (hardware.available_ram() or 0) // 2  # before the program can take any
        with contextlib.suppress(OSError):
            # With no terminal or console, an interactive program cannot take over the user's.
            process = subprocess.Popen(
                argv,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            if not _finishes(process, report, least_ram):
                report.unlink(missing_ok=True)
        output.seek(0)
        return output.read().decode(errors="replace"), _read(report)


def _read(report: Path) -> str:
    return report.read_text(errors="replace") if report.exists() else ""


def _finishes(process: "subprocess.Popen[bytes]", report: Path, least_ram: int) -> bool:
    """Wait until a survey ends, or idles after its warm-up. Return False if it had to be stopped,
    because it took too long or left less than `least_ram`, as one that loads the model would."""
    import psutil

    cpu_seconds = 0.0
    began = busy_at = time.monotonic()
    try:
        while time.monotonic() < began + _MAX_SECONDS:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
                return True
            if (hardware.available_ram() or 0) < least_ram:
                break
            with contextlib.suppress(psutil.Error):
                now = sum(sum(each.cpu_times()[:2]) for each in system.process_tree(process.pid))
                if now > cpu_seconds + 0.1:
                    busy_at, cpu_seconds = time.monotonic(), now
            if time.monotonic() > busy_at + _IDLE_SECONDS and "\nmemory " in _read(report):
                return True
        return False
    finally:
        for each in system.process_tree(process.pid) if process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()
