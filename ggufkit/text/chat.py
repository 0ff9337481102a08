"""Conversations, laid out as the model would see them: through its own chat template."""

import datetime
import json
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggufkit.errors import InputError
from ggufkit.text.tokenizer import Tokenizer

# llama.cpp falls back to ChatML too.
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FIXED_DAY = datetime.date(2025, 1, 1)  # a profile must not depend on the day that it is made


def _reject(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _normalised(message: dict[str, Any]) -> dict[str, Any]:
    if "from" in message:
        role = message["from"]
        return {"role": _SHAREGPT_ROLES.get(role, role), "content": message["value"]}
    content = message.get("content") or ""
    if isinstance(content, list):  # typed parts, of which only text has tokens
        content = "".join(part.get("text", "") for part in content)
    return {**message, "role": message["role"], "content": content}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_reject,
            strftime_now=_FIXED_DAY.strftime,
            bos_token=tokenizer.special("bos"),
            eos_token=tokenizer.special("eos"),
        )
        # Every document gets the tokenizer's prefix anyway.
        self._prefix = tokenizer.special("bos") if tokenizer.prefix else ""
        try:
            source = tokenizer.model.keys.text("tokenizer.chat_template", _CHATML)
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise InputError(
                f"the chat template in {tokenizer.model.path} cannot be read: {error}. "
                'Give conversations as plain "text" records instead'
            ) from None

    def render(self, messages: list[Any], tools: object, place: str) -> str:
        try:
            text = self._template.render(
                messages=[_normalised(message) for message in messages],
                tools=tools,
                add_generation_prompt=False,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"{place}: the model's chat template rejects this conversation ({error!r}). "
                'Each message needs a "role" and a "content"; correct or remove the record'
            ) from None
        return text.removeprefix(self._prefix)
