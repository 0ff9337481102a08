"""The commands that check and run a model which was just written."""

import shutil
from collections.abc import Sequence
from typing import Any

import click

from ggufkit import shell
from ggufkit.bridge import library
from ggufkit.cli.output import say, say_command
from ggufkit.container.model import open_model
from ggufkit.llamacpp.programs import as_installed
from ggufkit.llamacpp.targets import load_target, obstacles
from ggufkit.rewrite.plan import Plan
from ggufkit.store.ollama import ollama_commands
from ggufkit.units import as_argument


def say_notes_for_apps(plans: Sequence[Plan]) -> None:
    """Say what Ollama and LM Studio need, if an output is sharded or paged."""
    for note in dict.fromkeys(filter(None, map(_note_for_apps, plans))):
        say(note)


def say_check(plans: Sequence[Plan]) -> None:
    """Print the command that checks these outputs of one source."""
    argv, reason = _check_command(plans)
    say(f"Check {'it' if len(plans) == 1 else 'them'}:  {shell.join(argv)}")
    if reason:
        say(f"  {reason}")


def say_run(plans: Sequence[Plan]) -> None:
    """Print the command that runs each output in llama.cpp, and in Ollama."""
    for plan in plans:
        if _must_be_merged(plan):
            say(f"Join it before use:  {shell.join(_run_command(plan))}")
        else:
            say_command(plan.use, _run_command(plan))
        if host_cannot_stream(plan):
            pin = f"ggufkit pin {shell.quote(as_argument(plan.main))}"
            say(f"This host cannot stream. Here, run the line that this prints:  {pin}")
        if lines := _ollama_commands(plan):
            _say_in_turn("In Ollama:  ", lines)


def _say_in_turn(label: str, commands: Sequence[Sequence[str]]) -> None:
    """Print commands to run one after another. Windows PowerShell has no && to join them with."""
    lines = list(map(shell.join, commands))
    for i, line in enumerate([" && ".join(lines)] if shell.current() == shell.POSIX else lines):
        say(f"{'' if i else label:{len(label)}}{line}")


def commands_for(plan: Plan) -> dict[str, Any]:
    """Return the same commands for one output, as lists of arguments."""
    run = as_installed(_run_command(plan))
    return {"check": _check_command([plan])[0], "run": run, "ollama": _ollama_commands(plan)}


def host_cannot_stream(plan: Plan) -> bool:
    """Tell whether a standard model's plan streams experts, but the bridge cannot run here."""
    streams = plan.placement and plan.placement.streamed and plan.kind == "standard"
    return bool(streams and library.obstacle())


def _check_command(plans: Sequence[Plan]) -> tuple[list[str], str]:
    """Return the command, with options that suit a lossy output, and the reason for those."""
    outputs = [as_argument(plan.main) for plan in plans]
    if not plans[0].source:
        return ["ggufkit", "validate", *outputs], ""
    source, options, reason = plans[0].source[0], list[str](), ""
    if lossy := [plan.main for plan in plans if not plan.exact]:
        from ggufkit.check.verify import suggest_options  # This imports numba.

        tokenizer = click.get_current_context().params.get("tokenizer")
        options, reason = suggest_options(source, lossy, tokenizer, plans[0].engine)
    return ["ggufkit", "verify", as_argument(source), *outputs, *options], reason


def _run_command(plan: Plan) -> list[str]:
    if _must_be_merged(plan):
        return ["ggufkit", "merge", as_argument(plan.main)]
    streams = plan.has_fill_order and plan.use.served and not library.obstacle()
    argv = list(plan.launch) or plan.use.command(plan.main, plan.kind == "paged" or streams)
    return [*argv, "--mmproj", as_argument(plan.projector)] if plan.projector and argv else argv


def _is_sharded(plan: Plan) -> bool:
    return sum(file.role == "shard" for file in plan.files) > 1


def _must_be_merged(plan: Plan) -> bool:
    return _is_sharded(plan) and not plan.use.takes_shards


def _ollama_commands(plan: Plan) -> list[list[str]]:
    """Return the commands that run an output in Ollama, if the user has that and it can."""
    is_wanted = plan.manifest.target.lower() == "ollama"
    if not (is_wanted or shutil.which("ollama")) or plan.use.kind not in ("model", "embedder"):
        return []
    if any(obstacles(load_target("ollama"), open_model(plan.main), plan.kind == "paged")):
        return []
    return ollama_commands(plan.main, plan.context, embedder=plan.use.kind == "embedder")


def _note_for_apps(plan: Plan) -> str:
    if plan.kind == "paged":
        return (
            "Ollama and LM Studio cannot load a paged model. Run it as below, and point your app "
            "at llama-server's OpenAI API."
        )
    if _is_sharded(plan) and plan.use.served:
        return (
            "LM Studio loads shards that lie in one folder. For Ollama, join them with `ggufkit "
            "merge`."
        )
    return ""
