"""Whether a chat template is in the dialect of Jinja that llama.cpp parses.

The jinja2 package cannot judge that. llama.cpp has `generation` blocks and lets commas be left out
of lists, but it lacks `raw`, `include`, `with`, `{%+`, powers and most escapes. Nothing is built or
run here, so the precedence of operators does not matter.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.errors import Finding

TEMPLATE = "tokenizer.chat_template"
_TAG = re.compile(r"\{[{%]-?|\{#")
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>\d+(?:\.\d+)?)|(?P<word>\w+)
    |(?P<string>(?P<quote>['"])(?:(?!(?P=quote))[^\\]|\\[ntrbfv\\'"]|\\x[\da-fA-F]{2})*+(?P=quote))
    |(?P<mark>-?%\}|-?\}\}|\{[{%]|[<>=!]=|\*\*|//|[-+~*/%<>=(){}\[\],.:|]))""",
    re.ASCII | re.VERBOSE,
)
_OPERATORS = ("+", "-", "~", "*", "/", "//", "%", "<", ">", "<=", ">=", "==", "!=", "in")
_BARE_STATEMENTS = ("break", "continue", "generation", "endgeneration")
# The statements that may come next inside each kind of block, apart from its end.
_BRANCHES = {"if": ("elif", "else"), "for": ("else",)}


class TemplateSyntaxError(Exception):
    def __init__(self, at: int, cause: str) -> None:
        super().__init__(cause)
        self.at = at


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


def check_templates(model: Structure) -> Iterator[Finding]:
    """llama.cpp stops at a broken default template, and goes on without a broken named one."""
    for key, value in model.metadata.items():
        if key != TEMPLATE and not key.startswith(f"{TEMPLATE}."):
            continue
        if value.kind is not Kind.STRING:
            cause = f"{model.path}: {key} is {value.type_name}, so no chat is laid out by it"
            yield Finding("key.type", f"{cause}. {_remedy(key)}", "warning")
        elif complaint := syntax_error(value.decode()):
            message = f"{model.path}: llama.cpp cannot parse {key}: {complaint}. {_remedy(key)}"
            yield Finding("template.syntax", message, "error" if key == TEMPLATE else "warning")


def _remedy(key: str) -> str:
    return f"Replace it with `ggufkit repack --set {key}=@FILE`"


def syntax_error(source: str) -> str | None:
    source = source.partition("\0")[0]
    try:
        _Reader(source).template()
    except TemplateSyntaxError as error:
        line = source.count("\n", 0, error.at) + 1
        return f"line {line} {error}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def _tokens(source: str) -> Iterator[_Token]:
    """Those inside tags, and each tag's own marks. Text and comments can hold no error."""
    at = 0
    while tag := _TAG.search(source, at):
        if tag[0] == "{#":
            if (end := source.find("#}", tag.end())) < 0:
                raise TemplateSyntaxError(tag.start(), "opens a comment that never ends")
            at = end + 2
            continue
        yield _Token("mark", tag[0][:2], tag.start())
        at, braces, text = tag.end(), 0, ""
        while text not in ("%}", "}}"):
            if not (match := _TOKEN.match(source, at)):
                raise TemplateSyntaxError(at, _why_no_token(source[at:].lstrip()))
            text, at = match[0].lstrip(), match.end()
            if text == "}}" and braces:  # the first of them ends a dictionary
                text, at = "}", at - 1
            text = text[1:] if text in ("-%}", "-}}") else text
            braces += (text == "{") - (text == "}")
            yield _Token(match.lastgroup or "", text, at)
    yield _Token("end", "", len(source))


def _why_no_token(rest: str) -> str:
    if rest[:1] in ("'", '"'):
        return "has a string that never ends, or an escape that llama.cpp lacks"
    return f"has a stray {rest[0]!r}" if rest else "ends inside a tag"


class _Reader:
    """Each method takes one piece of the grammar off the tokens, or raises."""

    def __init__(self, source: str) -> None:
        self._rest = _tokens(source)
        self.next = next(self._rest)

    def advance(self) -> _Token:
        token, self.next = self.next, next(self._rest, self.next)
        return token

    def take(self, *texts: str) -> bool:
        if found := self.next.text in texts:
            self.advance()
        return found

    def need(self, text: str) -> None:
        if not self.take(text):
            self.fail(repr(text))

    def fail(self, wanted: str, token: _Token | None = None) -> NoReturn:
        token = token or self.next
        found = f"has {token.text[:40]!r}" if token.text else "ends"
        raise TemplateSyntaxError(token.at, f"{found} where {wanted} belongs")

    def template(self) -> None:
        blocks: list[tuple[str, tuple[str, ...]]] = []  # each open one's end, and its branches
        while self.next.kind != "end":
            if self.take("{{"):
                self.expression()
                self.need("}}")
                continue
            self.need("{%")
            name, (end, branches) = self.advance(), blocks[-1] if blocks else (None, ())
            if name.text == end:
                blocks.pop()
            elif name.text in branches and name.text == "elif":
                self.expression()
            elif name.text in branches:
                blocks[-1] = blocks[-1][0], ()
            elif self.statement(name, end):
                blocks.append((f"end{name.text}", _BRANCHES.get(name.text, ())))
            self.need("%}")
        if blocks:
            self.fail(repr(blocks[-1][0]))

    def statement(self, name: _Token, end: str | None) -> bool:
        """Whether it opens a block."""
        if name.text in _BARE_STATEMENTS:
            return False
        if name.text == "set":
            self.several(self.expression)
            if self.take("="):
                self.several(self.expression)
                return False
        elif name.text == "if":
            self.expression()
        elif name.text == "for":
            self.several(self.atom)
            self.need("in")
            self.expression()
        elif name.text in ("macro", "call"):
            if name.text == "call" and self.next.text == "(":
                self.arguments()
            self.atom()
            self.arguments()
        elif name.text == "filter":
            self.applied()
        else:
            self.fail("a statement that llama.cpp knows" + (f", or {end!r}," if end else ""), name)
        return True

    def several(self, item: Callable[[], None]) -> None:
        item()
        while self.take(","):
            item()

    def expression(self) -> None:
        self.operations()
        while self.take("if"):
            self.operations()
            if not self.take("else"):
                return
            self.operations()

    def operations(self) -> None:
        while True:
            while self.take("not"):
                pass
            self.operand()
            while self.operator():
                self.operand()
            if not self.take("and", "or"):
                return

    def operator(self) -> bool:
        if self.take("not"):
            self.need("in")
            return True
        return self.take(*_OPERATORS)

    def operand(self) -> None:
        """A value, its filters and its tests. A test's one argument needs no parentheses."""
        self.value()
        while self.take("|"):
            self.applied()
        while self.take("is"):
            self.take("not")
            if not self.applied() and self.next.text not in ("and", "or", "else"):
                if self.next.kind in ("number", "word", "string") or self.next.text in ("[", "{"):
                    self.value()

    def applied(self) -> bool:
        """A filter or a test. Whether it had arguments."""
        self.atom()
        if called := self.next.text == "(":
            self.suffixes()
        return called

    def value(self) -> None:
        while self.take("+", "-"):
            pass
        self.atom()
        self.suffixes()

    def suffixes(self) -> None:
        while self.next.text in ("(", ".", "["):
            if self.take("."):
                self.atom()
            elif self.take("["):
                while not self.take("]"):
                    if not self.take(":"):
                        self.expression()
            else:
                self.arguments()

    def arguments(self) -> None:
        self.need("(")
        while not self.take(")"):
            spread = self.take("*", "**")
            self.expression()
            if not spread and self.take("="):
                self.expression()
            self.take(",")

    def atom(self) -> None:
        token = self.advance()
        if token.kind == "string":
            while self.next.kind == "string":
                self.advance()
        elif token.text == "(":
            self.several(self.expression)
            self.need(")")
        elif token.text in ("[", "{"):
            while not self.take("]" if token.text == "[" else "}"):
                self.expression()
                if token.text == "{":
                    self.need(":")
                    self.expression()
                self.take(",")
        elif token.kind not in ("number", "word"):
            self.fail("a value", token)
