"""Run a chat template as llama-server runs it.

Templates are written for llama.cpp's dialect of Jinja, and many fail in plain jinja2. llama.cpp
also reshapes the messages to suit the template: it finds out what a template accepts by running it
on small chats, and it has special cases for some families of models.

A template can take any amount of time and memory, so use this module in a confined process.
"""

import contextlib
import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ggufkit.confinement import OverLimit

Json = dict[str, Any]

_PROBE = "Probe7"  # a word that no template prints by itself
_QUESTION = {"role": "user", "content": "Question"}


class Template:
    """A compiled chat template, with what it was found to accept."""

    def __init__(self, source: str, bos: str, eos: str, day: datetime.date) -> None:
        self._family = next(family for family in _FAMILIES if family.matches(source))
        self.source = self._family.patch_source(source)
        self._program = _compile(self.source, bos, eos, day)
        self._thinks = True  # until the last probe below has been run
        parts = self._probe([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        self._takes_parts = _PROBE in parts and not re.search(f"text.: .{_PROBE}", parts)
        self._takes_strings = _PROBE in self._probe([{"role": "user", "content": _PROBE}])
        system = [{"role": "system", "content": _PROBE}, _QUESTION]
        self._takes_system = _PROBE in self._probe(list(map(self._adapt_content, system)))
        self._takes_objects = self._prints_object_arguments()
        self._thinks = self._supports_reasoning()

    def generate(self, messages: list[Json], tools: list[Json], variables: Json) -> Iterator[str]:
        """Yield the prompt in pieces. A template is a program, and can raise any exception.

        Messages and tools have the form of OpenAI's Chat Completions, with only text as content.
        """
        messages = [self._adapt(message) for message in messages]
        if not self._takes_system and len(messages) > 1 and messages[0]["role"] == "system":
            both = "\n".join(_plain_content(message) for message in messages[:2])
            messages[:2] = [self._adapt_content({**messages[1], "content": both})]
        return self._run(messages, tools, variables)

    def _run(self, messages: list[Json], tools: list[Json], variables: Json) -> Iterator[str]:
        # By llama-server's defaults a model thinks if it can, and earlier reasoning stays.
        keep = variables.get("preserve_reasoning", True)
        context = {
            "enable_thinking": self._thinks,
            "preserve_reasoning": keep,
            "preserve_thinking": keep,
            "clear_thinking": not keep,
            "truncate_history_thinking": not keep,
            "drop_thinking": not keep,
        }
        if effort := variables.get("reasoning_effort"):
            context["reasoning_strength"] = effort
        context |= variables
        if tools:
            context["tools"] = tools
        context["messages"] = messages
        self._family.edit_context(context)
        return self._program.generate(context)

    def _adapt(self, message: Json) -> Json:
        """Return a copy of the message in the form that this template accepts."""
        adapted = self._adapt_content(_trim(message) if self._family.trims else message)
        if adapted["role"] == "developer" and not self._family.has_developer_role:
            adapted["role"] = "system"
        if self._takes_objects and "tool_calls" in adapted:
            adapted["tool_calls"] = list(map(_parse_arguments, adapted["tool_calls"]))
        return adapted

    def _adapt_content(self, message: Json) -> Json:
        content = message["content"]
        if not self._takes_parts:
            content = _plain_content(message)
        elif not self._takes_strings and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        return {**message, "content": content}

    def _prints_object_arguments(self) -> bool:
        """Return whether the template wants a call's arguments as an object, and not as JSON text.

        One that wants text gives itself away by printing the object in Python's spelling.
        """
        arguments = {"key": _PROBE}
        function = {"name": "probe", "arguments": arguments}
        call = {"type": "function", "function": function, "id": "probe0001"}
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
        definition = {"name": "probe", "description": "A tool", "parameters": schema}
        chat: list[Json] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Result", "tool_call_id": call["id"]},
            {"role": "assistant", "content": "Answer"},
            _QUESTION,
        ]
        messages = list(map(self._adapt_content, chat))
        text = self._probe(messages, {"type": "function", "function": definition})
        return _PROBE in text and str(arguments) not in text

    def _supports_reasoning(self) -> bool:
        """Return whether the template prints reasoning, or opens an answer otherwise to think."""

        def opening(thinks: bool) -> str:
            question = self._adapt_content(_QUESTION)
            text = self._probe([question], add_generation_prompt=True, enable_thinking=thinks)
            return text.rpartition("Question")[2]

        answer = {"role": "assistant", "content": "Answer", "reasoning_content": _PROBE}
        chat = [self._adapt_content(_QUESTION), self._adapt_content(answer)]
        return opening(True) != opening(False) or _PROBE in self._probe(chat)

    def _probe(self, messages: list[Json], *tools: Json, **variables: Any) -> str:
        """Return what the template prints for a small chat, or nothing if it rejects the chat."""
        try:
            return "".join(self._run(messages, list(tools), variables))
        except MemoryError:
            raise
        except (OverflowError, RecursionError) as error:  # so small a chat cannot be the cause
            raise OverLimit(f"it goes on without bound ({error})") from None
        except Exception:
            return ""


def _plain_content(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _parse_arguments(call: Json) -> Json:
    """Return the call with its arguments as an object.

    Anything else, such as code or JSON that was cut off, becomes the argument `input`.
    """
    text = call["function"]["arguments"]
    arguments = text if text.strip() else {}
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(text, strict=False)
    if not isinstance(arguments, dict):
        arguments = {"input": arguments}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _trim(message: Json) -> Json:
    trimmed = dict(message)
    for key in message.keys() & {"content", "reasoning_content"}:
        if isinstance(value := message[key], str):
            trimmed[key] = value.strip()
        else:
            trimmed[key] = [{**part, "text": part["text"].strip()} for part in value]
    return trimmed


# Special cases


@dataclass(frozen=True)
class _Family:
    """Templates that llama.cpp knows by strings in their source, and what it does for them."""

    contains: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    # It changes the template's variables in place. The messages among them are copies.
    edit_context: Callable[[Json], None] = lambda context: None
    patch_source: Callable[[str], str] = lambda source: source
    has_developer_role: bool = False
    trims: bool = False  # whether white space is stripped from each text

    def matches(self, source: str) -> bool:
        has_all = all(string in source for string in self.contains)
        return has_all and not any(string in source for string in self.lacks)


def _patch_gpt_oss(source: str) -> str:
    """Let an answer spell out its channels, and close the last answer as the others are closed.

    The original closes it with <|return|>, which ends a generation and so is never read.
    """
    source = re.sub(r'"<\|channel\|>\w+<\|message\|>" in message\.content', "false", source)
    return source.replace("<|return|>", "<|end|>")


def _copy_reasoning_to_thinking(context: Json) -> None:
    for message in context["messages"]:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]


def _put_thinking_before_calls(context: Json) -> None:
    """Keep only the reasoning of a turn with tool calls, as gpt-oss refuses content beside it."""
    _copy_reasoning_to_thinking(context)
    for message in context["messages"]:
        if "thinking" in message and "tool_calls" in message:
            del message["content"]


def _move_reasoning_into_parts(context: Json) -> None:
    for message in context["messages"]:
        if message["role"] in ("system", "assistant"):
            parts = message["content"]
            if isinstance(parts, str):
                parts = [{"type": "text", "text": parts}]
            if reasoning := message.pop("reasoning_content", None):
                parts = [{"type": "thinking", "thinking": reasoning}, *parts]
            message["content"] = parts


def _add_empty_reasoning(context: Json) -> None:
    for message in context["messages"]:
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")


def _sort_results_by_call(context: Json) -> None:
    ordered: list[Json] = []
    ranks: dict[object, int] = {}
    for are_results, run in itertools.groupby(context["messages"], lambda m: m["role"] == "tool"):
        group = list(run)
        if are_results:
            group.sort(key=lambda result: ranks.get(result.get("tool_call_id", ""), 0))
        else:
            ranks = {call.get("id"): i for i, call in enumerate(group[-1].get("tool_calls", ()))}
        ordered += group
    context["messages"] = ordered


def _add_language_codes(context: Json) -> None:
    codes = {key: context.get(key, "en-GB") for key in ("source_lang_code", "target_lang_code")}
    for message in context["messages"]:
        if message["role"] == "user":
            message["content"] = [{"type": "text", "text": _plain_content(message), **codes}]


# The first that matches applies.
_FAMILIES = (
    # Ministral 3
    _Family(
        ("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"),
        lacks=("[CALL_ID]",),
        edit_context=_move_reasoning_into_parts,
    ),
    # Harmony with calls in XML
    _Family(("<|channel|>", "<|constrain|>xml"), has_developer_role=True),
    # gpt-oss and LLM-jp
    _Family(
        ("<|channel|>",),
        edit_context=_put_thinking_before_calls,
        patch_source=_patch_gpt_oss,
        has_developer_role=True,
    ),
    # K2 Horizon
    _Family(("<|ifm|im_start|>", "<ifm|tool_calls>"), edit_context=_add_empty_reasoning),
    # LFM2 and LFM2.5
    _Family(("<|tool_list_start|>",), edit_context=_copy_reasoning_to_thinking),
    _Family(("List of tools: ",), edit_context=_copy_reasoning_to_thinking),
    # DeepSeek V4
    _Family(("DSML",), lacks=("function_calls",), edit_context=_sort_results_by_call),
    # TranslateGemma
    _Family(("[source_lang_code]", "[target_lang_code]"), edit_context=_add_language_codes),
    # StepFun
    _Family(("You have access to the following functions in JSONSchema",), trims=True),
    # All others
    _Family(),
)


# llama.cpp's dialect of Jinja


def _compile(source: str, bos: str, eos: str, day: datetime.date) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _GenerationBlock],
        undefined=jinja2.ChainableUndefined,
        finalize=_printable,
    )
    environment.filters.update(tojson=_to_json, string=_to_string, trim=_strip)
    environment.globals.update(
        bos_token=bos,
        eos_token=eos,
        raise_exception=_raise_exception,
        strftime_now=day.strftime,
        datetime=day.strftime("%b %d %Y"),
        date_string=day.strftime("%d %b %Y"),
    )
    tree = _TildeAsPlus().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


class _Environment(SandboxedEnvironment):
    """A sandbox in which any value can be added to a string, and a missing value adds nothing."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            # `+` would escape the text beside a string that is marked as safe.
            return "".join(_to_string(side) for side in (left, right) if side is not None)
        return left + right


class _TildeAsPlus(NodeTransformer):
    """Rewrite `a ~ b` as `"" + a + b`, so that it converts values as `+` does."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        total: nodes.Expr = nodes.Const("")
        for operand in node.nodes:
            total = nodes.Add(total, self.visit(operand))
        total.set_lineno(node.lineno)
        return total


class _GenerationBlock(Extension):
    """Accept `{% generation %}`, which marks the model's own tokens for a trainer, as a no-op."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _printable(value: object) -> object:
    """Return what `{{ value }}` prints: a list's items in a row, and nothing for None or a dict."""
    if isinstance(value, list | tuple):
        return "".join(str(_printable(item)) for item in value)
    return "" if value is None or isinstance(value, dict) else value


def _to_string(value: object) -> str:
    """Convert a value as `str` does, but escape a nested string only if it has an apostrophe."""
    if isinstance(value, list):
        return f"[{', '.join(map(_quote, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_quote(key)}: {_quote(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    return str(value)


def _quote(value: object) -> str:
    if not isinstance(value, str):
        return _to_string(value)
    return _to_json(value) if "'" in value else f"'{value}'"


def _strip(value: object, chars: str | None = None) -> str:
    return _to_string(value).strip(chars)


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        # Filters such as `map` give iterators here, and lists in llama.cpp.
        default=lambda other: list(other) if isinstance(other, Iterator) else None,
    )
