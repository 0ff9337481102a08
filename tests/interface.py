"""All that a program can rely on, as flat facts: commands, flags, names, arguments and JSON fields.

It uses only what is public. To record a release, in an empty folder:

    PYTHONPATH=RELEASE python MAIN/tests/interface.py > MAIN/fixtures/interfaces/COMMIT.json
"""

import inspect
import json
import shutil
from pathlib import Path

import click
from click.testing import CliRunner

import ggufkit
from ggufkit.cli.main import cli

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODEL, TEXT = FIXTURES / "tiny-qwen4exp.gguf", FIXTURES / "held-out.txt"
REQUIRED = "required"
TIGHT = ("--ram-gib", 0.011, "--vram-gib", 0, "--reserve-gib", 0, "--ctx", 16, "--layout", "hdd")
# The fields of these objects are named by data, and not by ggufkit.
BY_DATA = ("types", "tensors")


def plain(default):
    """A default, where it is the same on every machine."""
    simple = default is None or isinstance(default, bool | int | float | str | tuple)
    return repr(default) if simple else type(default).__name__


def commands():
    context = click.Context(cli)
    named = {name: cli.get_command(context, name) for name in cli.list_commands(context)}
    for name, command in {"": cli, **named}.items():
        yield f"ggufkit {name}", "command"
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                need = REQUIRED if parameter.required else "optional"
                yield f"ggufkit {name} {parameter.human_readable_name}", need
                continue
            form = "flag" if parameter.is_flag else "values" if parameter.multiple else "value"
            default = parameter.default if isinstance(parameter.default, int | str) else None
            for flag in parameter.opts:
                usage = REQUIRED if parameter.required else f"{form}, default {default or None}"
                yield f"ggufkit {name} {flag}", usage
                for choice in getattr(parameter.type, "choices", ()):
                    yield f"ggufkit {name} {flag} {choice}", "choice"


def arguments(name, function):
    for i, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}(#{i})", each.name
        default = "this machine's" if each.name == "threads" else plain(each.default)
        yield f"{name}({each.name})", REQUIRED if each.default is each.empty else default


def members(name, kind):
    fields = getattr(kind, "__dataclass_fields__", ())
    for member in sorted({*fields, *dir(kind)}):
        if not member.startswith("_"):
            method = inspect.isfunction(getattr(kind, member, None))
            yield f"{name}.{member}", "method" if method else "attribute"
            yield from arguments(f"{name}.{member}", getattr(kind, member)) if method else ()


def names():
    for name in ggufkit.__all__:
        item = getattr(ggufkit, name)
        yield name, "class" if isinstance(item, type) else "function"
        if isinstance(item, type) and issubclass(item, Exception):
            yield from ((f"{name} is a {base.__name__}", "base") for base in item.__mro__[1:])
            continue
        yield from arguments(name, item)
        yield from members(name, item) if isinstance(item, type) else ()


def results():
    """Objects that calls return, and whose classes have no public name."""
    options = ggufkit.Options(set=["general.name=x"])
    plan = ggufkit.plan_repack(MODEL, "edited.gguf", options)
    advice = ggufkit.advise(MODEL, ram_gib=8, vram_gib=0, layout="nvme")
    objects = {
        "find_model()": ggufkit.find_model(MODEL),
        "Plan.files[]": plan.files[0],
        "Manifest.files[]": ggufkit.write(plan).files[0],
        "Advice.placement": advice.placement,
        "Advice.placement.forecast": advice.placement.forecast,
        "Advice.placement.machine": advice.placement.machine,
        "Advice.remedies[]": advice.remedies[0],
        "measure_layout()": advice.placement.machine.layout,
        "make_profile()": ggufkit.make_profile(MODEL, "none", corpus=[TEXT], dry_run=True),
        "Bench.decode": ggufkit.bench(MODEL, TEXT, tokens=8).decode,
    }
    for name, item in objects.items():
        yield from members(name, type(item))


def fields(path, item):
    if isinstance(item, dict):
        for key, value in item.items():
            name = "*" if path.endswith(BY_DATA) else key
            yield from fields(f"{path}.{name}", value)
    elif isinstance(item, list):
        for value in item:
            yield from fields(f"{path}[]", value)
    elif not path.endswith(("keys[].value", "[][]")):  # those may be of any type
        yield path, "number" if type(item) in (int, float) else type(item).__name__


def run(*words):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    return result.stdout


def documents():
    corpus = ("--corpus", TEXT, "--public-corpus")
    run("profile", MODEL, *corpus, "--experts", "--expert-tokens", 512, "-o", "counts")
    cluster = ("--cluster-ngrams", "--profile", "counts", "--text", TEXT)
    run("split", MODEL, *TIGHT, *cluster, "-o", "paged.gguf")
    (paged,) = Path().glob("paged-00001-*.gguf")
    run("repack", paged, "--type", "Q4_0", "--table-type", "int4", "-o", "lossy.gguf")
    (lossy,) = Path().glob("lossy-00001-*.gguf")
    run("export", paged, "--format", "json", "-o", "order.json")
    # A drive is timed from an empty page cache, so by a file that no other test has open.
    unshared = shutil.copy(MODEL, "timed.gguf")
    printed = {
        "inspect": ("inspect", paged, "--keys", "--tensors"),
        "plan": ("plan", MODEL, *TIGHT),
        "verify": ("verify", MODEL, lossy, "--tokens", 64, "--max-kld", 0),
        "validate": ("validate", paged, "--target", "llama.cpp-b9222"),
        "bench": ("bench", paged, "--against", MODEL, "--text", TEXT, "--tokens", 8),
        "bench --write-layout": ("bench", unshared, "--write-layout", "drive.toml"),
        "pin": ("pin", paged, "--status"),
    }
    for name, words in printed.items():
        yield from fields(f"{name} --json ", json.loads(run(*words, "--json")))
    for name in ("paged.manifest.json", "lossy.manifest.json", "order.json"):
        yield from fields(f"{name} ", json.loads(Path(name).read_bytes()))


PARTS = {"commands": commands, "names": names, "results": results, "json": documents}


def describe(part):
    """Each fact, with every value that it was seen to have."""
    facts = {}
    for fact, value in PARTS[part]():
        facts[fact] = sorted({*facts.get(fact, ()), value})
    return facts


if __name__ == "__main__":
    parts = (
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in describe(part).items())
        + "\n}"
        for part in PARTS
    )
    print("{" + ",\n".join(parts) + "}")
