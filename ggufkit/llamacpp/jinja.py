"""Check that a chat template is in the dialect of Jinja that llama.cpp parses.

The jinja2 package cannot tell that. llama.cpp has `generation` blocks and lets commas be left out
of lists, but it lacks `raw`, `include`, `with`, `{%+`, powers and most escapes. Nothing is built or
run here, so the precedence of operators does not matter.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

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


class _ParseError(Exception):
    def __init__(self, at: int, cause: str) -> None:
        super().__init__(cause)
        self.at = at


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


def syntax_error(source: str) -> str | None:
    """Describe the first place at which llama.cpp fails to parse a template, or return None."""
    source = source.partition("\0")[0]
    try:
        _TemplateParser(source).template()
    except _ParseError as error:
        line = source.count("\n", 0, error.at) + 1
        return f"line {line} {error}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def _tokens(source: str) -> Iterator[_Token]:
    """Yield the tokens of all tags, with their delimiters. Plain text can hold no error."""
    at = 0
    while tag := _TAG.search(source, at):
        if tag[0] == "{#":
            if (end := source.find("#}", tag.end())) < 0:
                raise _ParseError(tag.start(), "opens a comment that never ends")
            at = end + 2
            continue
        yield _Token("mark", tag[0][:2], tag.start())
        at, braces, text = tag.end(), 0, ""
        while text not in ("%}", "}}"):
            if not (match := _TOKEN.match(source, at)):
                raise _ParseError(at, _why_no_token(source[at:].lstrip()))
            text, at = match[0].lstrip(), match.end()
            if text == "}}" and braces:  # The first of the two braces ends a dictionary.
                text, at = "}", at - 1
            text = text[1:] if text in ("-%}", "-}}") else text
            braces += (text == "{") - (text == "}")
            yield _Token(match.lastgroup or "", text, at)
    yield _Token("end", "", len(source))


def _why_no_token(rest: str) -> str:
    if rest[:1] in ("'", '"'):
        return "has a string that never ends, or an escape that llama.cpp lacks"
    return f"has a stray {rest[0]!r}" if rest else "ends inside a tag"


class _TemplateParser:
    """A recursive descent parser. Each method consumes one piece of the grammar, or raises."""

    def __init__(self, source: str) -> None:
        self._rest = _tokens(source)
        self.next = next(self._rest)

    def advance(self) -> _Token:
        token, self.next = self.next, next(self._rest, self.next)
        return token

    def accept(self, *texts: str) -> bool:
        if found := self.next.text in texts:
            self.advance()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(repr(text))

    def fail(self, wanted: str, token: _Token | None = None) -> NoReturn:
        token = token or self.next
        found = f"has {token.text[:40]!r}" if token.text else "ends"
        raise _ParseError(token.at, f"{found} where {wanted} belongs")

    def template(self) -> None:
        blocks: list[tuple[str, tuple[str, ...]]] = []  # each open block's end tag and branches
        while self.next.kind != "end":
            if self.accept("{{"):
                self.expression()
                self.expect("}}")
                continue
            self.expect("{%")
            name, (end, branches) = self.advance(), blocks[-1] if blocks else (None, ())
            if name.text == end:
                blocks.pop()
            elif name.text in branches and name.text == "elif":
                self.expression()
            elif name.text in branches:
                blocks[-1] = blocks[-1][0], ()
            elif self.statement(name, end):
                blocks.append((f"end{name.text}", _BRANCHES.get(name.text, ())))
            self.expect("%}")
        if blocks:
            self.fail(repr(blocks[-1][0]))

    def statement(self, name: _Token, end: str | None) -> bool:
        """Parse the rest of a statement, and tell whether it opens a block."""
        if name.text in _BARE_STATEMENTS:
            return False
        if name.text == "set":
            self.comma_separated(self.expression)
            if self.accept("="):
                self.comma_separated(self.expression)
                return False
        elif name.text == "if":
            self.expression()
        elif name.text == "for":
            self.comma_separated(self.atom)
            self.expect("in")
            self.expression()
        elif name.text in ("macro", "call"):
            if name.text == "call" and self.next.text == "(":
                self.arguments()
            self.atom()
            self.arguments()
        elif name.text == "filter":
            self.filter_or_test()
        else:
            self.fail("a statement that llama.cpp knows" + (f", or {end!r}," if end else ""), name)
        return True

    def comma_separated(self, item: Callable[[], None]) -> None:
        item()
        while self.accept(","):
            item()

    def expression(self) -> None:
        self.operations()
        while self.accept("if"):
            self.operations()
            if not self.accept("else"):
                return
            self.operations()

    def operations(self) -> None:
        while True:
            while self.accept("not"):
                pass
            self.operand()
            while self.operator():
                self.operand()
            if not self.accept("and", "or"):
                return

    def operator(self) -> bool:
        if self.accept("not"):
            self.expect("in")
            return True
        return self.accept(*_OPERATORS)

    def operand(self) -> None:
        """Parse a value, its filters and its tests. A test's one argument needs no parentheses."""
        self.value()
        while self.accept("|"):
            self.filter_or_test()
        while self.accept("is"):
            self.accept("not")
            if not self.filter_or_test() and self.next.text not in ("and", "or", "else"):
                if self.next.kind in ("number", "word", "string") or self.next.text in ("[", "{"):
                    self.value()

    def filter_or_test(self) -> bool:
        """Parse a filter or a test, and tell whether it had arguments in parentheses."""
        self.atom()
        if called := self.next.text == "(":
            self.suffixes()
        return called

    def value(self) -> None:
        while self.accept("+", "-"):
            pass
        self.atom()
        self.suffixes()

    def suffixes(self) -> None:
        while self.next.text in ("(", ".", "["):
            if self.accept("."):
                self.atom()
            elif self.accept("["):
                while not self.accept("]"):
                    if not self.accept(":"):
                        self.expression()
            else:
                self.arguments()

    def arguments(self) -> None:
        self.expect("(")
        while not self.accept(")"):
            spread = self.accept("*", "**")
            self.expression()
            if not spread and self.accept("="):
                self.expression()
            self.accept(",")

    def atom(self) -> None:
        token = self.advance()
        if token.kind == "string":
            while self.next.kind == "string":
                self.advance()
        elif token.text == "(":
            self.comma_separated(self.expression)
            self.expect(")")
        elif token.text in ("[", "{"):
            while not self.accept("]" if token.text == "[" else "}"):
                self.expression()
                if token.text == "{":
                    self.expect(":")
                    self.expression()
                self.accept(",")
        elif token.kind not in ("number", "word"):
            self.fail("a value", token)
