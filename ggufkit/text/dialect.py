"""Jinja as llama.cpp runs it. Templates are written for that, and many fail in plain jinja2."""

import datetime
import json
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer


def compiled(source: str, day: datetime.date, **constants: str) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _Generation],
        undefined=jinja2.ChainableUndefined,
        finalize=_printed,
    )
    environment.filters.update(tojson=_to_json, string=_spelt, trim=_trimmed)
    environment.globals.update(
        raise_exception=_reject,
        strftime_now=day.strftime,
        datetime=day.strftime("%b %d %Y"),
        date_string=day.strftime("%d %b %Y"),
        **constants,
    )
    tree = _TildeAsPlus().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


class _Environment(SandboxedEnvironment):
    """Anything can be added to a string, and what is missing adds nothing."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            # Not `+`, which would escape the text beside a string that is marked as safe.
            return "".join(_spelt(side) for side in (left, right) if side is not None)
        return left + right


class _TildeAsPlus(NodeTransformer):
    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        total: nodes.Expr = nodes.Const("")
        for operand in node.nodes:
            total = nodes.Add(total, self.visit(operand))
        total.set_lineno(node.lineno)
        return total


class _Generation(Extension):
    """These blocks tell a trainer which tokens are the model's own, and change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _printed(value: object) -> object:
    if isinstance(value, list | tuple):
        return "".join(str(_printed(item)) for item in value)
    return "" if value is None or isinstance(value, dict) else value


def _spelt(value: object) -> str:
    """Nearly as Python does, but a string inside is escaped only if it has an apostrophe."""
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_quoted(key)}: {_quoted(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    return str(value)


def _quoted(value: object) -> str:
    if not isinstance(value, str):
        return _spelt(value)
    return _to_json(value) if "'" in value else f"'{value}'"


def _trimmed(value: object, chars: str | None = None) -> str:
    return _spelt(value).strip(chars)


def _reject(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators,
        sort_keys=sort_keys, default=_plain,
    )  # fmt: skip


def _plain(value: object) -> object:
    """Filters such as `map` give iterators here, and lists in llama.cpp."""
    return list(value) if isinstance(value, Iterator) else None
