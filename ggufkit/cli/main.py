"""The `ggufkit` entry point: it dispatches commands, and turns exceptions into error messages."""

import difflib
import errno
import importlib
import io
import logging
import os
import signal
import sys
from typing import Any

import click

from ggufkit import job, shell
from ggufkit.cli.options import refuse_repeats
from ggufkit.cli.output import say
from ggufkit.errors import GgufkitError
from ggufkit.version import __version__

# Each command, in the order of --help, and the module of this package that defines it.
COMMANDS = {
    "inspect": "reports",
    "plan": "plan",
    "profile": "calibrate",
    "repack": "rewrite",
    "quantize": "rewrite",
    "split": "rewrite",
    "merge": "rewrite",
    "restore": "rewrite",
    "verify": "check",
    "validate": "check",
    "generate": "calibrate",
    "exec": "run",
    "bench": "run",
    "pin": "run",
    "export": "calibrate",
    "report": "reports",
    "synth": "rewrite",
}
_REMEDIES = {
    errno.ENOSPC: "Free some space and run the same command again",
    errno.EDQUOT: "Free some space and run the same command again",
    errno.EACCES: "Check its permissions, and on Windows that no other program has it open",
    errno.EROFS: "Put -o on a drive that can be written",
    errno.ENOENT: "Check the name",
    errno.EINVAL: 'Check the name. Some systems forbid <>:"|?* in one',
    errno.EMFILE: "Raise the limit with `ulimit -n`, or join the shards with `ggufkit merge`",
    errno.EFBIG: "Put -o on a file system that takes large files",
}


def _debug_option() -> click.Option:
    def remember(context: click.Context, _: click.Parameter, wanted: bool) -> None:
        context.meta["debug"] = context.meta.get("debug") or wanted

    help = "Show a traceback with an error."
    return click.Option(["--debug"], is_flag=True, expose_value=False, callback=remember, help=help)


class _StderrHandler(logging.Handler):
    """Prints log records as notes and warnings on stderr, skipping repeats of the same message."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        if (line := f"{kind}: {record.getMessage()}") not in self._shown:
            self._shown.add(line)
            say(line, err=True)


class _Commands(click.Group):
    """Loads each command's module on demand, and turns any failure into one line on stderr."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        module = importlib.import_module(f"ggufkit.cli.{COMMANDS[name]}")
        command: click.Command = getattr(module, f"{name}_command")
        if not any(parameter.name == "debug" for parameter in command.params):
            command.params.append(_debug_option())
        return command

    def resolve_command(
        self, context: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        close = difflib.get_close_matches(args[0], COMMANDS, n=1)
        if close and args[0] not in COMMANDS and not context.resilient_parsing:
            context.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        name, command, rest = super().resolve_command(context, args)
        if command and not context.resilient_parsing:
            refuse_repeats(command, rest)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        logger = logging.getLogger("ggufkit")
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
        job.show_progress = sys.stderr.isatty()
        try:
            return super().invoke(context)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if context.meta.get("debug"):
                raise
            say(f"error: {_error_message(error)}", err=True)
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 2)
        finally:
            logger.handlers, logger.propagate = [], True


def _error_message(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. The inputs are intact; the same command resumes a long job"
    if isinstance(error, GgufkitError):
        return str(error)
    if isinstance(error, OSError):
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        remedy = _REMEDIES.get(error.errno or 0, "Check the drive, and run the command again")
        return f"{place}{error.strerror or error}. {remedy}"
    if isinstance(error, MemoryError):
        return "out of memory. Lower --max-memory, or close other programs"
    return f"a bug in ggufkit: {error!r}. Please report what --debug prints"


def _print_completion(context: click.Context, _: click.Parameter, kind: str | None) -> None:
    if kind and not context.resilient_parsing:
        from click.shell_completion import shell_complete

        context.exit(shell_complete(cli, {}, "ggufkit", "_GGUFKIT_COMPLETE", f"{kind}_source"))


_SETTINGS = {"max_content_width": 100, "help_option_names": ["-h", "--help"]}


@click.group("ggufkit", _Commands, params=[_debug_option()], context_settings=_SETTINGS)
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    callback=_print_completion,
    expose_value=False,
    is_eager=True,
    help="Print a script that turns on tab completion.",
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Rewrite GGUF models so that they run well on machines they do not fit.

    MODEL is a GGUF file, any shard of a set, or a folder. Left out, it is the model in the
    current folder. `quantize`, `repack`, `split`, `merge` and `verify` also take
    hf://ORG/REPO[:QUANT], ollama://NAME or a folder of safetensors.

    \b
    Example:
      ggufkit plan model.gguf
    """


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as on Ctrl-C.
    arguments = sys.argv[1:]
    if sys.platform == "win32":
        arguments = shell.expand_paths(arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows gives a pipe or a file its ANSI page.
            encoding = "utf-8" if sys.platform == "win32" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    cli(arguments, prog_name="ggufkit")
