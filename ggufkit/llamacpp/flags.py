"""llama.cpp's command-line flags: reading them from a command, and adding them to one."""

import configparser
import contextlib
import functools
import os
import re
import sys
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
OVERRIDES = Flag("--override-tensor -ot", "LLAMA_ARG_OVERRIDE_TENSOR")
CPU_EXPERT_LAYERS = Flag("--n-cpu-moe -ncmoe", "LLAMA_ARG_N_CPU_MOE")
CPU_EXPERTS = Flag("--cpu-moe -cmoe", "LLAMA_ARG_CPU_MOE", switch="1")
GPU_CACHE = Flag("--moe-cache-mib", "LLAMA_ARG_MOE_CACHE_MIB")
FIT = Flag("--fit")
TABLE_FILE = Flag("--ple")
DRAFT_MODEL = Flag("--model-draft -md --spec-draft-model", "LLAMA_ARG_SPEC_DRAFT_MODEL")
_COMPANION_FILES = (
    DRAFT_MODEL,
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


def _config_files() -> list[Path]:
    """Return the paths of the system's and the user's config.ini, the weaker one first."""
    folders = ["/etc", os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]
    if sys.platform == "win32":
        folders = [os.environ.get(name, "") for name in ("PROGRAMDATA", "APPDATA")]
    return [Path(folder, "llama.cpp", "config.ini") for folder in folders if folder]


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
        name = name.lower().removesuffix(".exe")
        if name == "llama" and self.argv[1:]:
            for program, subcommands in SUBCOMMANDS.items():
                if self.argv[1] in subcommands:
                    return program
        return name

    @property
    def launcher(self) -> Sequence[str]:
        """The words that start the program: its path, and for `llama` the subcommand."""
        return self.argv[: 1 if Command(self.argv[:1]).program == self.program else 2]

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

    @property
    def places_experts(self) -> bool:
        """Whether the user has said which tensors go on the GPU."""
        placing = (GPU_LAYERS, CPU_EXPERT_LAYERS, CPU_EXPERTS, OVERRIDES)
        return any(self.value(flag) is not None for flag in placing)

    def value(self, flag: Flag) -> str | None:
        """Return the flag's value in the command, the environment or config.ini, in that order."""
        given = self._given(flag)
        return self._configured(flag) if given is None else given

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

    def unknown_options(self) -> list[str]:
        """Return the options that an estimate of the command's memory takes no account of."""
        known = (MODEL, DRAFT_MODEL, CONTEXT, SLOTS, PROMPT_CACHE, CHECKPOINTS)
        names = {name for flag in known for name in flag.names.split()}
        options = (word.partition("=")[0] for word in self.argv[1:])
        return [
            each for each in options if re.fullmatch(r"--?[a-z][\w-]*", each) and each not in names
        ]

    def whole_load_flag(self) -> str | None:
        """Return the flag, if any, that makes llama.cpp read all weights at startup."""
        if (mode := self.value(LOAD_MODE)) not in (None, "auto", "mmap"):
            return f"--load-mode {mode}"
        return next((flag for flag in _FULL_READ_FLAGS if flag in self.argv[1:]), None)

    def missing(self, wanted: Settings) -> Settings:
        """Return the `wanted` settings that the user left unset and `with_settings` can apply.

        A value in config.ini is passed on in place of the wanted one, as older builds ignore it.
        """
        missing = {}
        for flag, value in wanted.items():
            if self._given(flag) is None and (flag.variable or self._accepts(flag)):
                if (configured := self._configured(flag)) is None:
                    missing[flag] = value
                elif flag.switch is None:
                    missing[flag] = configured
        return missing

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

    def _given(self, flag: Flag) -> str | None:
        if given := self._occurrences(flag):
            return given[-1][1] if flag.switch is None else flag.switch
        return os.environ.get(flag.variable) if flag.variable else None

    def _configured(self, flag: Flag) -> str | None:
        keys = [name.lstrip("-") for name in flag.names.split()] + [flag.variable.lower()]
        return next((self._config[key] for key in keys if key in self._config), None)

    @functools.cached_property
    def _config(self) -> dict[str, str]:
        """The defaults in llama.cpp's config.ini files. Their keys are flags or variables."""
        settings: dict[str, str] = {}
        for path in _config_files() if self.program.startswith("llama") else ():
            parser = configparser.ConfigParser(
                strict=False, interpolation=None, inline_comment_prefixes=(";", "#")
            )
            with contextlib.suppress(OSError, configparser.Error):  # llama.cpp reports those.
                lines = path.read_text("utf-8-sig", "replace").splitlines()
                parser.read_file(["[default]", *map(str.strip, lines)])
                for section in filter(parser.has_section, ("*", "default")):
                    settings |= parser[section]
        return settings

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
