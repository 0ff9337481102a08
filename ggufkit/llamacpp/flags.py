"""llama.cpp's command-line flags: reading them from a command, and adding them to one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Flag:
    """One option of llama.cpp's programs."""

    names: str  # separated by spaces; ggufkit writes the first
    variable: str = ""  # the environment variable that llama.cpp reads in the flag's place
    switch: str | None = None  # for a flag that takes no value, the variable's equivalent value
    recent: bool = False  # An older build rejects the flag, but ignores the variable.

    @property
    def name(self) -> str:
        return self.names.split()[0]


Settings = dict[Flag, object]  # the value of each flag; it is ignored for a switch

MODEL = Flag("-m --model", "LLAMA_ARG_MODEL")
OTHER_MODELS = Flag(  # from the network, or for a router
    "-mu --model-url -hf -hfr --hf-repo -dr --docker-repo --models-dir --models-preset"
)
CONTEXT = Flag("-c --ctx-size", "LLAMA_ARG_CTX_SIZE")
SLOTS = Flag("--parallel -np", "LLAMA_ARG_N_PARALLEL")
PROMPT_CACHE = Flag("--cache-ram -cram", "LLAMA_ARG_CACHE_RAM")
CHECKPOINTS = Flag("--ctx-checkpoints -ctxcp --swa-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS")
LOAD_MODE = Flag("--load-mode -lm", "LLAMA_ARG_LOAD_MODE", recent=True)
LAZY_MODE = Flag("--lazy-mode -lzm", "LLAMA_ARG_LAZY_MODE", recent=True)
# These two list their opposites too, so that a user's choice stands either way.
NO_REPACK = Flag("--no-repack -nr --repack", "LLAMA_ARG_REPACK", switch="0")
NO_WARMUP = Flag("--no-warmup --warmup", switch="")
GPU_LAYERS = Flag("-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS")
DEVICES = Flag("--device -dev", "LLAMA_ARG_DEVICE")
CPU_EXPERT_LAYERS = Flag("--n-cpu-moe -ncmoe", "LLAMA_ARG_N_CPU_MOE")
CPU_EXPERTS = Flag("--cpu-moe -cmoe", "LLAMA_ARG_CPU_MOE", switch="1")
GPU_CACHE = Flag("--moe-cache-mib", "LLAMA_ARG_MOE_CACHE_MIB")
FIT = Flag("--fit")
TABLE_FILE = Flag("--ple")
_OTHER_FILES = (
    Flag("--model-draft -md --spec-draft-model"),
    Flag("--mmproj -mm", "LLAMA_ARG_MMPROJ"),
    Flag("--lora"),
)
_WHOLE_LOADS = ("--no-mmap", "--mlock", "--direct-io", "-dio", "--check-tensors")
# The one program `llama` does the job of each of these, chosen by its first argument.
SUBCOMMANDS = {
    "llama-server": ("serve", "server"),
    "llama-cli": ("cli", "client"),
    "llama-completion": ("completion", "complete"),
}


def as_words(settings: Settings) -> list[str]:
    """Write settings as command-line arguments."""
    words = []
    for flag, value in settings.items():
        words += [flag.name, str(value)] if flag.switch is None else [flag.name]
    return words


@dataclass(frozen=True)
class Command:
    """A command line that a user gave. An empty one stands for a llama-server run as a service."""

    words: Sequence[str]

    @property
    def program(self) -> str:
        """The program's name, with `llama serve` read as `llama-server`, and so on."""
        name = Path(self.words[0]).name if self.words else "llama-server"
        if name == "llama" and self.words[1:]:
            return next((own for own, words in SUBCOMMANDS.items() if self.words[1] in words), name)
        return name

    @property
    def serves(self) -> bool:
        """Whether the program has slots, a prompt cache and checkpoints."""
        return self.program in ("llama-server", "llama-cli")

    @property
    def generates(self) -> bool:
        """Whether the program generates text, and so is known to take this module's flags."""
        return self.program in SUBCOMMANDS

    @property
    def slots(self) -> int:
        """The number of slots that the command asks for, or 0 if it leaves that to llama.cpp."""
        return max(self.number(SLOTS) or 0, 0)

    def value(self, flag: Flag) -> str | None:
        """Return the flag's last value in the command, or else that of its variable."""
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
        return Command([*self.words, "--model" if self._occurrences(MODEL) else "-m", model])

    def other_files_size(self) -> int:
        """Return the bytes of the draft model, projector and LoRA that the command loads."""
        paths = map(self.value, _OTHER_FILES)
        return sum(os.path.getsize(path) for path in paths if path and os.path.isfile(path))

    def whole_load_flag(self) -> str | None:
        """Return the flag, if any, that makes llama.cpp read every expert at the start."""
        if (mode := self.value(LOAD_MODE)) not in (None, "auto", "mmap"):
            return f"--load-mode {mode}"
        return next((flag for flag in _WHOLE_LOADS if flag in self.words[1:]), None)

    def missing(self, wanted: Settings) -> Settings:
        """Return the wanted settings that the user has not set, and that there is a way to set."""
        return {
            flag: value
            for flag, value in wanted.items()
            if self.value(flag) is None and (flag.variable or self._accepts(flag))
        }

    def with_settings(self, settings: Settings) -> tuple[list[str], dict[str, str]]:
        """Return the words with flags added, and variables for the flags that it may reject."""
        words, variables = list(self.words), {}
        for flag, value in settings.items():
            if self._accepts(flag):
                words += as_words({flag: value})
            else:
                variables[flag.variable] = flag.switch or str(value)
        return words, variables

    def _accepts(self, flag: Flag) -> bool:
        return bool(self.words) and self.generates and not flag.recent

    def _occurrences(self, flag: Flag) -> list[tuple[str, str]]:
        """Return each spelling of the flag in the command, with the value that follows it."""
        found = []
        for word, following in zip(self.words[1:], [*self.words[2:], ""], strict=False):
            spelling, equals, attached = word.partition("=")
            if spelling.replace("_", "-") in flag.names.split():
                found.append((spelling, attached if equals else following))
        return found
