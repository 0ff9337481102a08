"""Reading and adding the options of a llama.cpp program."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Flag:
    flags: tuple[str, ...]  # the first is the one that is written
    variable: str = ""  # that llama.cpp reads in its place
    switched: str | None = None  # for a flag with no value, what the variable then says
    recent: bool = False  # an older build rejects the flag, but passes over the variable


MODEL = Flag(("-m", "--model"), "LLAMA_ARG_MODEL")
OTHER_MODELS = Flag(  # from the network, or for a router
    ("-mu", "--model-url", "-hf", "-hfr", "--hf-repo", "-dr", "--docker-repo", "--models-dir",
     "--models-preset")
)  # fmt: skip
CONTEXT = Flag(("-c", "--ctx-size"), "LLAMA_ARG_CTX_SIZE")
SLOTS = Flag(("-np", "--parallel"), "LLAMA_ARG_N_PARALLEL")
PROMPT_CACHE = Flag(("--cache-ram", "-cram"), "LLAMA_ARG_CACHE_RAM")
CHECKPOINTS = Flag(
    ("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints"), "LLAMA_ARG_CTX_CHECKPOINTS"
)
LOAD_MODE = Flag(("--load-mode", "-lm"), "LLAMA_ARG_LOAD_MODE", recent=True)
LAZY_MODE = Flag(("--lazy-mode", "-lzm"), "LLAMA_ARG_LAZY_MODE", recent=True)
# These two list their opposites too, so that a user's choice stands either way.
NO_REPACK = Flag(("--no-repack", "-nr", "--repack"), "LLAMA_ARG_REPACK", "0")
NO_WARMUP = Flag(("--no-warmup", "--warmup"), switched="")
GPU_LAYERS = Flag(("-ngl", "--gpu-layers", "--n-gpu-layers"), "LLAMA_ARG_N_GPU_LAYERS")
DEVICES = Flag(("--device", "-dev"), "LLAMA_ARG_DEVICE")
CPU_EXPERT_LAYERS = Flag(("--n-cpu-moe", "-ncmoe"), "LLAMA_ARG_N_CPU_MOE")
CPU_EXPERTS = Flag(("--cpu-moe", "-cmoe"), "LLAMA_ARG_CPU_MOE", "1")
GPU_CACHE = Flag(("--moe-cache-mib",), "LLAMA_ARG_MOE_CACHE_MIB")
COMPANIONS = (  # files that are loaded beside the model
    Flag(("--model-draft", "-md", "--spec-draft-model")),
    Flag(("--mmproj", "-mm"), "LLAMA_ARG_MMPROJ"),
    Flag(("--lora",)),
)
_WHOLE_LOADS = ("--no-mmap", "--mlock", "--direct-io", "-dio", "--check-tensors")
_SERVERS = ("llama-server", "llama-cli")
_GENERATORS = (*_SERVERS, "llama-completion")
# The one program `llama` does the job of each of these, by its first word.
SUBCOMMANDS = {
    "llama-server": ("serve", "server"),
    "llama-cli": ("cli", "client"),
    "llama-completion": ("completion", "complete"),
}


@dataclass(frozen=True)
class Command:
    """With no words, it stands for a server that a service manager will start."""

    words: Sequence[str]

    @property
    def _program(self) -> str:
        name = Path(self.words[0]).name if self.words else _SERVERS[0]
        if name == "llama" and self.words[1:]:
            return next((own for own, words in SUBCOMMANDS.items() if self.words[1] in words), name)
        return name

    @property
    def serves(self) -> bool:
        """Whether it has slots, a prompt cache and checkpoints."""
        return self._program in _SERVERS

    @property
    def generates(self) -> bool:
        """Whether it is known to take the options above, and to need a context for a chat."""
        return self._program in _GENERATORS

    def typed(self, option: Flag) -> list[tuple[str, str]]:
        """Each flag of the option among the words, with what follows it."""
        found = []
        for word, following in zip(self.words[1:], [*self.words[2:], ""], strict=False):
            flag, equals, attached = word.partition("=")
            if flag.replace("_", "-") in option.flags:
                found.append((flag, attached if equals else following))
        return found

    def value(self, option: Flag) -> str | None:
        """The last that is given; else its variable's."""
        if typed := self.typed(option):
            return typed[-1][1] if option.switched is None else option.switched
        return os.environ.get(option.variable) if option.variable else None

    def models(self) -> list[str]:
        """Those that it names. Outside llama.cpp, -m may mean anything, as it does to Python."""
        named = [
            name
            for flag, name in self.typed(MODEL)
            if flag != "-m" or self._program.startswith("llama") or _may_be_a_model(name)
        ]
        return named + [name for _, name in self.typed(OTHER_MODELS)]

    def with_model(self, model: str) -> list[str]:
        return [*self.words, "--model" if self.typed(MODEL) else "-m", model]

    def number(self, option: Flag) -> int | None:
        try:
            return int(self.value(option) or "")
        except ValueError:
            return None

    def loads_whole(self) -> str | None:
        """The option by which llama.cpp reads every expert at the start, if one is given."""
        if (mode := self.value(LOAD_MODE)) not in (None, "auto", "mmap"):
            return f"--load-mode {mode}"
        return next((flag for flag in _WHOLE_LOADS if flag in self.words[1:]), None)

    def lacking(self, wanted: Mapping[Flag, object]) -> dict[Flag, str]:
        """Those that the user has not set, and that there is a way to set."""
        return {
            option: str(value)
            for option, value in wanted.items()
            if self.value(option) is None and (option.variable or self._takes_flag(option))
        }

    def adding(self, settings: Mapping[Flag, str]) -> tuple[list[str], dict[str, str]]:
        """The new words, and variables for what cannot be a flag."""
        flags = {option: value for option, value in settings.items() if self._takes_flag(option)}
        variables = {
            option.variable: option.switched or value
            for option, value in settings.items()
            if option not in flags
        }
        return [*self.words, *as_flags(flags)], variables

    def _takes_flag(self, option: Flag) -> bool:
        return bool(self.words) and self.generates and not option.recent


def _may_be_a_model(name: str) -> bool:
    return name.endswith(".gguf") or os.path.isfile(name)


def as_flags(settings: Mapping[Flag, str]) -> list[str]:
    pairs = ((o.flags[0], v)[: 2 if o.switched is None else 1] for o, v in settings.items())
    return [word for pair in pairs for word in pair]
