"""One function for each kind of file. Each gives the documents in it, as a model would see them."""

import contextlib
import gzip
import html
import itertools
import json
import re
import sqlite3
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

Reader = Callable[[Path], Iterator[str]]

_HAN = "\u4e00-\u9fff"
_LONGEST_CODE = 120_000  # characters; longer source files are mostly generated tables
_ROLES = {"human": "user", "gpt": "assistant"}


def _text(path: Path, encoding: str = "utf-8") -> str:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return data.decode(encoding, errors="replace").replace("\r\n", "\n")


def _records(path: Path) -> list[Any]:
    text = _text(path)
    if text.startswith("["):
        return json.loads(text)
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def _without_tags(markup: str) -> str:
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def plain(path: Path) -> Iterator[str]:
    yield _text(path)


def code(path: Path) -> Iterator[str]:
    if len(text := _text(path)) <= _LONGEST_CODE:
        yield text


def wrapped(path: Path) -> Iterator[str]:
    """NLTK's books, in lines of a fixed width. A model writes a paragraph on one line."""
    yield re.sub(r"(?<=\S) *\n *(?=\S)| {2,}", " ", _text(path, "latin-1"))


def web_page(path: Path) -> Iterator[str]:
    """The paragraphs and listings."""
    blocks = re.findall(r"(?s)<(p|pre)\b[^>]*>(.*?)</\1>", _text(path))
    texts = (body if tag == "pre" else " ".join(body.split()) for tag, body in blocks)
    yield re.sub(f"(?<=[{_HAN}]) (?=[{_HAN}])", "", "\n\n".join(map(_without_tags, texts)))


def spaced(path: Path) -> Iterator[str]:
    """Europarl, which has a space on each side of every punctuation mark."""
    yield re.sub(r" (?=[.,;:!?)'])|(?<=[('\u2019]) ", "", _text(path))


def tagged(path: Path) -> Iterator[str]:
    """Chinese words, each with its part of speech after a slash."""
    yield re.sub(r"/[A-Za-z]+ *", "", _text(path))


def quotations(path: Path) -> Iterator[str]:
    """A file for fortune(6), without the lines that name authors."""
    entries = re.sub(r"(?m)^\s+--.*\n", "", _text(path)).split("\n%\n")
    yield "\n".join(" ".join(entry.split()) for entry in entries)


def chinese_comments(path: Path) -> Iterator[str]:
    """The Chinese lines of Python docstrings."""
    lines = (line for line in _text(path).split("\n") if re.search(f"[{_HAN}]{{4}}", line))
    yield "\n".join(_without_tags(re.sub(r'^\s*(:param \w+: |r""")?', "", each)) for each in lines)


def glosses(path: Path) -> Iterator[str]:
    """WordNet's definitions and examples."""
    yield "\n".join(re.findall(r"(?m)\| (.*?) *$", _text(path))).replace('"', "")


def statutes(path: Path) -> Iterator[str]:
    with contextlib.closing(sqlite3.connect(path)) as database:
        articles = database.execute("SELECT law_id, article_text FROM articles ORDER BY id")
        for _, law in itertools.groupby(articles, key=lambda article: article[0]):
            yield "\n".join(text for _, text in law)


def _messages(strings: Iterable[str]) -> Iterator[str]:
    """Of a program's messages, those that are more than a label, without their placeholders."""
    sentences = (_without_tags(each) for each in strings if len(each.encode()) >= 24)
    yield re.sub(r"\{[^{}]*\}|\$\d|&&", "", "\n".join(sentences))


def json_messages(path: Path) -> Iterator[str]:
    """The strings of a JSON or JavaScript file, other than keys."""
    strings = re.findall(r'("(?:[^"\\\n]|\\.)*")(:?)', _text(path))
    return _messages(json.loads(string, strict=False) for string, is_key in strings if not is_key)


def pak_messages(path: Path) -> Iterator[str]:
    """Chromium's resources: a 12-byte header, then a 16-bit id and a 32-bit offset for each."""
    data = path.read_bytes()
    (count,) = struct.unpack_from("<H", data, 8)
    offsets = [at for _, at in struct.iter_unpack("<HI", data[12 : 12 + 6 * (count + 1)])]
    strings = (data[a:b].decode(errors="replace") for a, b in itertools.pairwise(offsets))
    return _messages(string for string in strings if "\ufffd" not in string)


def _chat(turns: Iterable[tuple[str, str]]) -> str:
    """In ChatML, the markup of Qwen's template."""
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def _answer(text: str) -> tuple[str, str]:
    return "assistant", f"<think>\n\n</think>\n\n{text}"


def dialogues(path: Path) -> Iterator[str]:
    """ChatterBot's YAML: a list of conversations, each a list of turns."""
    for i, conversation in enumerate(re.split(r"(?m)^- (?=- )", _text(path))[1:]):
        lines = re.split(r"(?m)^ *- ", conversation)[1:]
        said = [" ".join(line.split()).strip("'\"") for line in lines]
        turns = list(zip(itertools.cycle(("user", "assistant")), said))
        if i % 2 and len(turns) % 2 == 0:  # as a thinking model's template has the last turn
            turns[-1] = _answer(said[-1])
        yield _chat(turns)


def tool_calls(path: Path) -> Iterator[str]:
    """BFCL's requests, with the tools on offer and the calls that answer them."""
    answers = path.parent / "possible_answer" / path.name
    known = _records(answers) if answers.exists() else []
    calls = {each["id"]: each["ground_truth"] for each in known}
    for record in _records(path):
        tools = "".join(
            json.dumps({"type": "function", "function": tool}, ensure_ascii=False) + "\n"
            for tool in record.get("function", ())
        )
        tools = tools.replace('"dict"', '"object"').replace('"float"', '"number"')  # JSON Schema
        turns = [("system", f"# Tools\n\n<tools>\n{tools}</tools>")] if tools else []
        turns += [(each["role"], each["content"]) for turn in record["question"] for each in turn]
        if tools and record["id"] in calls:
            turns.append(_answer("\n".join(map(_call, calls[record["id"]]))))
        yield _chat(turns)


def _call(call: dict[str, dict[str, list[object]]]) -> str:
    ((name, arguments),) = call.items()
    values = "".join(f"<parameter={k}>\n{v[0]}\n</parameter>\n" for k, v in arguments.items() if v)
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def conversations(path: Path) -> Iterator[str]:
    """LLaMA-Factory's samples, in its three layouts."""
    for record in _records(path):
        if "instruction" in record:
            question = f"{record['instruction']}\n{record['input']}".strip()
            yield _chat([("user", question), ("assistant", record["output"])])
        elif "messages" in record:
            yield _chat((turn["role"], turn["content"]) for turn in record["messages"])
        else:
            turns = [*record["conversations"], record["chosen"]]
            yield _chat((_ROLES.get(turn["from"], turn["from"]), turn["value"]) for turn in turns)


def text_records(path: Path) -> Iterator[str]:
    return (record["text"] for record in _records(path))


def turns_of(chat: str) -> list[dict[str, str]]:
    """The messages of a chat that a reader above laid out, or none for any other text."""
    turns = re.findall(r"(?s)<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", chat)
    return [{"role": role, "content": text} for role, text in turns]


def country_profile(path: Path) -> Iterator[str]:
    """The World Factbook's paragraphs on history and the economy, with surnames not in capitals."""
    profile = json.loads(_text(path))
    for section, field in (("Introduction", "Background"), ("Economy", "Economy - overview")):
        if text := profile.get(section, {}).get(field, {}).get("text"):
            text = re.sub(r"\b[A-Z]{5,}\b", lambda name: name[0].title(), text)
            yield re.sub(r"\s*\+\+\s*", "\n", text)


def unindented(path: Path) -> Iterator[str]:
    yield "\n".join(filter(None, map(str.strip, _text(path).split("\n"))))
