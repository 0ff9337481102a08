"""llama.cpp's command-line flags: reading them from a command, and adding them to one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Flag:
    """One option of llama.cpp's programs."""

    names: str  # its spellings, separated by spaces; ggufkit writes the first
    variable: str = ""  # the equivalent environment variable, if any
    switch: str | None = None  # None if the flag takes a value; else what to set `variable` to
    recent: bool = False  # Older builds reject the flag, so `exec` sets the variable instead.

    @property
    def name(self) -> str:
        return self.names.split()[0]


Settings = dict[Flag, object]  # The value is ignored for a flag that takes none.

MODEL = Flag("-m --model", "LLAMA_ARG_MODEL")
OTHER_MODELS = Flag(  # models to download, or to serve in router mode
    "-mu --model-url -hf -hfr --hf-repo -dr --docker-repo --models-dir --models-preset"
)
CONTEXT = Flag("-c --ctx-size", "LLAMA_ARG_CTX_SIZE")
SLOTS = Flag("--parallel -np", "LLAMA_ARG_N_PARALLEL")
PROMPT_CACHE = Flag("--cache-ram -cram", "LLAMA_ARG_CACHE_RAM")
CHECKPOINTS = Flag("--ctx-checkpoints -ctxcp --swa-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS")
LOAD_MODE = Flag("--load-mode -lm", "LLAMA_ARG_LOAD_MODE", recent=True)
LAZY_MODE = Flag("--lazy-mode -lzm", "LLAMA_ARG_LAZY_MODE", recent=True)
# These two include the opposite flag, so that ggufkit never overrides a user's choice of either.
NO_REPACK = Flag("--no-repack -nr --repack", "LLAMA_ARG_REPACK", switch="0")
NO_WARMUP = Flag("--no-warmup --warmup", switch="")
GPU_LAYERS = Flag("-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS")
DEVICES = Flag("--device -dev", "LLAMA_ARG_DEVICE")
CPU_EXPERT_LAYERS = Flag("--n-cpu-moe -ncmoe", "LLAMA_ARG_N_CPU_MOE")
CPU_EXPERTS = Flag("--cpu-moe -cmoe", "LLAMA_ARG_CPU_MOE", switch="1")
GPU_CACHE = Flag("--moe-cache-mib", "LLAMA_ARG_MOE_CACHE_MIB")
FIT = Flag("--fit")
TABLE_FILE = Flag("--ple")
_COMPANION_FILES = (
    Flag("--model-draft -md --spec-draft-model"),
    Flag("--mmproj -mm", "LLAMA_ARG_MMPROJ"),
    Flag("--lora"),
)
_FULL_READ_FLAGS = ("--no-mmap", "--mlock", "--direct-io", "-dio", "--check-tensors")
# The subcommands of the combined `llama` binary that replace each of these programs.
SUBCOMMANDS = {
    "llama-server": ("serve", "server"),
    "llama-cli": ("cli", "client"),
    "llama-completion": ("completion", "complete"),
}


def as_arguments(settings: Settings) -> list[str]:
    """Convert settings to command-line arguments."""
    arguments = []
    for flag, value in settings.items():
        arguments += [flag.name, str(value)] if flag.switch is None else [flag.name]
    return arguments


@dataclass(frozen=True)
class Command:
    """A user's command line, for reading and adding llama.cpp's flags.

    An empty command stands for a llama-server that is run as a service.
    """

    argv: Sequence[str]

    @property
    def program(self) -> str:
        """The program's name, with `llama serve` read as `llama-server`, and so on."""
        name = Path(self.argv[0]).name if self.argv else "llama-server"
        if name == "llama" and self.argv[1:]:
            for program, subcommands in SUBCOMMANDS.items():
                if self.argv[1] in subcommands:
                    return program
        return name

    @property
    def serves(self) -> bool:
        """Whether the program runs llama.cpp's server, with slots, prompt cache and checkpoints."""
        return self.program in ("llama-server", "llama-cli")

    @property
    def generates(self) -> bool:
        """Whether this is llama-server, -cli or -completion, which accept this module's flags."""
        return self.program in SUBCOMMANDS

    @property
    def slots(self) -> int:
        """The number of slots that the command asks for, or 0 if it leaves that to llama.cpp."""
        return max(self.number(SLOTS) or 0, 0)

    def value(self, flag: Flag) -> str | None:
        """Return the flag's last value in the command, else its environment variable, else None."""
        if given := self._occurrences(flag):
            return given[-1][1] if flag.switch is None else flag.switch
        return os.environ.get(flag.variable) if flag.variable else None

    def number(self, flag: Flag) -> int | None:
        try:
            return int(self.value(flag) or "")
        except ValueError:
            return None

    def models(self) -> list[str]:
        """Return the models that the command names."""
        named = []
        for spelling, value in self._occurrences(MODEL):
            # Outside llama.cpp, -m may mean anything, as it does to Python.
            means_model = spelling != "-m" or self.program.startswith("llama")
            if means_model or value.endswith(".gguf") or os.path.isfile(value):
                named.append(value)
        return named + [value for _, value in self._occurrences(OTHER_MODELS)]

    def with_model(self, model: str) -> "Command":
        """Append `-m model`, or `--model model` if -m already means something else (`python
        -m`)."""
        return Command([*self.argv, "--model" if self._occurrences(MODEL) else "-m", model])

    def other_files_size(self) -> int:
        """Return the bytes of the draft model, projector and LoRA that the command loads."""
        paths = map(self.value, _COMPANION_FILES)
        return sum(os.path.getsize(path) for path in paths if path and os.path.isfile(path))

    def whole_load_flag(self) -> str | None:
        """Return the flag, if any, that makes llama.cpp read all weights at startup."""
        if (mode := self.value(LOAD_MODE)) not in (None, "auto", "mmap"):
            return f"--load-mode {mode}"
        return next((flag for flag in _FULL_READ_FLAGS if flag in self.argv[1:]), None)

    def missing(self, wanted: Settings) -> Settings:
        """Return the `wanted` settings that the user left unset and `with_settings` can apply."""
        return {
            flag: value
            for flag, value in wanted.items()
            if self.value(flag) is None and (flag.variable or self._accepts(flag))
        }

    def with_settings(self, settings: Settings) -> tuple[list[str], dict[str, str]]:
        """Apply settings, and return (argv, environment variables).

        A flag that the program might reject is set through its environment variable instead.
        """
        argv, variables = list(self.argv), {}
        for flag, value in settings.items():
            if self._accepts(flag):
                argv += as_arguments({flag: value})
            else:
                variables[flag.variable] = flag.switch or str(value)
        return argv, variables

    def _accepts(self, flag: Flag) -> bool:
        return bool(self.argv) and self.generates and not flag.recent

    def _occurrences(self, flag: Flag) -> list[tuple[str, str]]:
        """Return each spelling of the flag in the command, with the value that follows it."""
        found = []
        for argument, following in zip(self.argv[1:], [*self.argv[2:], ""], strict=False):
            spelling, equals, attached = argument.partition("=")
            if spelling.replace("_", "-") in flag.names.split():
                found.append((spelling, attached if equals else following))
        return found
