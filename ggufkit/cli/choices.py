"""How `quantize` presents what a budget came to."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ggufkit.cli.output import say, say_table
from ggufkit.units import format_size

_EVIDENCE = {
    "measured": "sensitivities that the runner measured",
    "imatrix": "the imatrix, and usual sensitivities by role",
    "prior": "usual sensitivities by role alone; --imatrix or --calibrate does better",
}


def say_choice(choices: Mapping[str, Mapping[str, Any]]) -> None:
    """Each is a `Plan.choice`, by the name of its file."""
    evidence = {each["evidence"] for each in choices.values()}
    best = next(words for key, words in _EVIDENCE.items() if key in evidence)
    say(f"Types were chosen by {best}.")
    rows = [
        (name, format_size(each["size"]), f"{each['bpw']:.2f}", _loss(each))
        for name, each in choices.items()
    ]
    measured = "measured" in evidence
    heading = f"{'estimated' if measured else 'guessed'} KL divergence"
    say_table([("", "size", "bits per weight", heading), *rows], "<>><")
    if not measured and any(each["kl_divergence"] for each in choices.values()):
        say("Nothing was measured, and the loss can be many times that guess.")
    for words in dict.fromkeys(_of_the_table(each) for each in choices.values() if each["table"]):
        say(words)


def _loss(choice: Mapping[str, Any]) -> str:
    from ggufkit.quant.budget import in_words

    if (loss := choice["kl_divergence"]) is None:
        return "-"
    grade = in_words(loss, measured=choice["evidence"] == "measured")
    return f"{loss:.2g}, {grade}" if grade else f"{loss:.2g}"


def _of_the_table(choice: Mapping[str, Any]) -> str:
    if in_ram := choice["table_in_ram"]:
        return f"The n-gram table counts with the {format_size(in_ram)} of it that stay in RAM."
    if in_ram is not None:
        return "The n-gram table takes none of that RAM, as it stays on storage."
    if kind := choice["table_type"]:
        return f"The n-gram table counts, and becomes {kind}. --table-type keep leaves it as it is."
    return "The n-gram table counts. The budget does not choose its type, or predict its loss."


def say_types(types: Mapping[str, str]) -> None:
    """A row for each role and type, with its blocks."""
    blocks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, kind in types.items():
        number, role = re.findall(r"^(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?$", name, re.DOTALL)[0]
        blocks[role][kind] += [int(number)] if number else []
    rows = [
        ("" if place else role, kind, _in_runs(sorted(numbers)))
        for role, own in blocks.items()
        for place, (kind, numbers) in enumerate(own.items())
    ]
    say_table([("tensor", "type", "blocks"), *rows], "<<<")


def _in_runs(numbers: Sequence[int]) -> str:
    runs = (
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
