"""Render a chat template exactly as llama-server does.

Templates are written for llama.cpp's dialect of Jinja, and many fail in plain jinja2. llama.cpp
also adapts the messages to the template: it detects what a template accepts by rendering small test
chats, and it has special cases for some model families.

A template can use unbounded time and memory, so call this module only in a subprocess with resource
limits (see `ggufkit.confinement`).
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

_MARKER = "Probe7"  # put into test chats and searched for in the output; no template contains it
_QUESTION = {"role": "user", "content": "Question"}


class Template:
    """A compiled chat template, which adapts messages to the formats that it accepts."""

    def __init__(self, source: str, bos: str, eos: str, day: datetime.date) -> None:
        self._special_case = next(case for case in _SPECIAL_CASES if case.matches(source))
        self.source = self._special_case.patch_source(source)
        self._program = _compile(self.source, bos, eos, day)
        self._enable_thinking = True  # a provisional value for the test chats below
        # Content is a string or a list of parts. A template that expects a string dumps the list.
        parts = self._try_render([{"role": "user", "content": [{"type": "text", "text": _MARKER}]}])
        self._accepts_parts = _MARKER in parts and not re.search(f"text.: .{_MARKER}", parts)
        self._accepts_strings = _MARKER in self._try_render([{"role": "user", "content": _MARKER}])
        system = [{"role": "system", "content": _MARKER}, _QUESTION]
        self._accepts_system = _MARKER in self._try_render(list(map(self._adapt_content, system)))
        self._wants_object_arguments = self._prints_object_arguments()
        self._enable_thinking = self._supports_reasoning()

    def generate(self, messages: list[Json], tools: list[Json], variables: Json) -> Iterator[str]:
        """Yield the rendered prompt in pieces. A template is a program, and can raise anything.

        Messages and tools are in OpenAI's Chat Completions format, with text-only content.
        """
        messages = [self._adapt(message) for message in messages]
        if not self._accepts_system and len(messages) > 1 and messages[0]["role"] == "system":
            both = "\n".join(_plain_content(message) for message in messages[:2])
            messages[:2] = [self._adapt_content({**messages[1], "content": both})]
        return self._run(messages, tools, variables)

    def _run(self, messages: list[Json], tools: list[Json], variables: Json) -> Iterator[str]:
        # llama-server enables thinking where supported, and keeps the reasoning of earlier turns.
        keep = variables.get("preserve_reasoning", True)
        context = {
            "enable_thinking": self._enable_thinking,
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
        self._special_case.edit_context(context)
        return self._program.generate(context)

    def _adapt(self, message: Json) -> Json:
        """Return a copy of the message in the form that this template accepts."""
        adapted = self._adapt_content(_trim(message) if self._special_case.trims else message)
        if adapted["role"] == "developer" and not self._special_case.has_developer_role:
            adapted["role"] = "system"
        if self._wants_object_arguments and "tool_calls" in adapted:
            adapted["tool_calls"] = list(map(_parse_arguments, adapted["tool_calls"]))
        return adapted

    def _adapt_content(self, message: Json) -> Json:
        content = message["content"]
        if not self._accepts_parts:
            content = _plain_content(message)
        elif not self._accepts_strings and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        return {**message, "content": content}

    def _prints_object_arguments(self) -> bool:
        """Tell whether the template expects tool-call arguments as an object, not a JSON string.

        Given an object, a template that expects a string prints its Python repr.
        """
        arguments = {"key": _MARKER}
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
        text = self._try_render(messages, {"type": "function", "function": definition})
        return _MARKER in text and str(arguments) not in text

    def _supports_reasoning(self) -> bool:
        """Tell whether the template prints reasoning, or `enable_thinking` changes its prompt."""

        def generation_prompt(thinks: bool) -> str:
            question = self._adapt_content(_QUESTION)
            text = self._try_render([question], add_generation_prompt=True, enable_thinking=thinks)
            return text.rpartition("Question")[2]

        answer = {"role": "assistant", "content": "Answer", "reasoning_content": _MARKER}
        chat = [self._adapt_content(_QUESTION), self._adapt_content(answer)]
        return generation_prompt(True) != generation_prompt(False) or _MARKER in self._try_render(
            chat
        )

    def _try_render(self, messages: list[Json], *tools: Json, **variables: Any) -> str:
        """Render a small test chat, or return "" if the template rejects it."""
        try:
            return "".join(self._run(messages, list(tools), variables))
        except MemoryError:
            raise
        except (OverflowError, RecursionError) as error:  # The chat is tiny, so blame the template.
            raise OverLimit(f"it goes on without bound ({error})") from None
        except Exception:
            return ""


def _plain_content(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _parse_arguments(call: Json) -> Json:
    """Return a tool call with its JSON arguments parsed into a dict.

    Arguments that are not a JSON object, such as code or truncated JSON, become `{"input": ...}`.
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
        value = message[key]
        if isinstance(value, str):
            trimmed[key] = value.strip()
        else:
            trimmed[key] = [{**part, "text": part["text"].strip()} for part in value]
    return trimmed


# Special cases


@dataclass(frozen=True)
class _SpecialCase:
    """llama.cpp's workarounds for one model family, recognized by substrings of its template."""

    contains: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    # Edits the template's variables in place. The messages in them are copies, so this is safe.
    edit_context: Callable[[Json], None] = lambda context: None
    patch_source: Callable[[str], str] = lambda source: source
    has_developer_role: bool = False
    trims: bool = False  # whether whitespace is stripped from content and reasoning

    def matches(self, source: str) -> bool:
        has_all = all(string in source for string in self.contains)
        return has_all and not any(string in source for string in self.lacks)


def _patch_gpt_oss(source: str) -> str:
    """Patch gpt-oss's template to allow channel tags in content, and to end turns with <|end|>.

    The original ends the last turn with <|return|>, which stops generation and so is never input.
    """
    source = re.sub(r'"<\|channel\|>\w+<\|message\|>" in message\.content', "false", source)
    return source.replace("<|return|>", "<|end|>")


def _copy_reasoning_to_thinking(context: Json) -> None:
    for message in context["messages"]:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]


def _adapt_gpt_oss_messages(context: Json) -> None:
    """Drop `content` from turns with reasoning and tool calls, as gpt-oss's template requires."""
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
    """Sort consecutive tool results into the order of the tool calls that precede them."""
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


# The first matching entry applies.
_SPECIAL_CASES = (
    # Ministral 3
    _SpecialCase(
        ("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"),
        lacks=("[CALL_ID]",),
        edit_context=_move_reasoning_into_parts,
    ),
    # Harmony with calls in XML
    _SpecialCase(("<|channel|>", "<|constrain|>xml"), has_developer_role=True),
    # gpt-oss and LLM-jp
    _SpecialCase(
        ("<|channel|>",),
        edit_context=_adapt_gpt_oss_messages,
        patch_source=_patch_gpt_oss,
        has_developer_role=True,
    ),
    # K2 Horizon
    _SpecialCase(("<|ifm|im_start|>", "<ifm|tool_calls>"), edit_context=_add_empty_reasoning),
    # LFM2 and LFM2.5
    _SpecialCase(("<|tool_list_start|>",), edit_context=_copy_reasoning_to_thinking),
    _SpecialCase(("List of tools: ",), edit_context=_copy_reasoning_to_thinking),
    # DeepSeek V4
    _SpecialCase(("DSML",), lacks=("function_calls",), edit_context=_sort_results_by_call),
    # TranslateGemma
    _SpecialCase(("[source_lang_code]", "[target_lang_code]"), edit_context=_add_language_codes),
    # StepFun
    _SpecialCase(("You have access to the following functions in JSONSchema",), trims=True),
    # All others
    _SpecialCase(),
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
    """A sandbox in which `+` concatenates any value with a string, and None counts as empty."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            # Python's `+` would HTML-escape one side if the other is marked as safe.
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
    """Print `{{ value }}` as llama.cpp does: lists are concatenated, None and dicts are empty."""
    if isinstance(value, list | tuple):
        return "".join(str(_printable(item)) for item in value)
    return "" if value is None or isinstance(value, dict) else value


def _to_string(value: object) -> str:
    """Like `str`, but as in llama.cpp a nested string is escaped only if it has an apostrophe."""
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
