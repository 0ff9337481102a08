"""Write docs/commands.md from `--help`: make docs"""

from pathlib import Path

import click

from ggufkit.cli.main import COMMANDS, cli

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
OPENING = """# Commands

This page is made from `--help` by `make docs`.

- MODEL is a GGUF file, any shard of a set, or a folder. Left out, it is the current folder's one
  model; where one was made from another, it is the latest. `inspect` and `plan` also take
  [addresses and unfinished downloads](planning.md#which-file-to-download).
- `-o OUT.gguf` names the main file. Its companions and `OUT.manifest.json` sit beside it.
- Results go to stdout. Warnings go to stderr, and so do progress bars if that is a terminal.
- Exit codes: 0 for success; 1 when `verify` or `validate` found a defect; 2 for bad usage, unusable
  input or an I/O failure; 130 after Ctrl-C.
- For tab completion, add `eval "$(ggufkit --completion bash)"` to your shell's start-up file.
"""


def reference():
    root = click.Context(cli, info_name="ggufkit", terminal_width=98, **cli.context_settings)
    sections = [OPENING, f"```text\n{root.get_help()}\n```\n"]
    for name in COMMANDS:
        context = click.Context(cli.get_command(root, name), root, name)
        sections.append(f"## {name}\n\n```text\n{context.get_help()}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
