"""Check that a chat template is valid in llama.cpp's dialect of Jinja.

The jinja2 package accepts a different grammar. llama.cpp has `generation` blocks and allows lists
without commas, but it lacks `raw`, `include`, `with`, `{%+`, `**` and most string escapes. This
parser builds no tree, so it can ignore operator precedence.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

_TAG = re.compile(r"\{[{%]-?|\{#")
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>\d+(?:\.\d+)?)|(?P<word>\w+)
    |(?P<string>(?P<quote>['"])(?:(?!(?P=quote))[^\\]|\\[ntrbfv\\'"]|\\x[\da-fA-F]{2})*+(?P=quote))
    |(?P<punctuation>-?%\}|-?\}\}|\{[{%]|[<>=!]=|\*\*|//|[-+~*/%<>=(){}\[\],.:|]))""",
    re.ASCII | re.VERBOSE,
)
_OPERATORS = ("+", "-", "~", "*", "/", "//", "%", "<", ">", "<=", ">=", "==", "!=", "in")
_BARE_STATEMENTS = ("break", "continue", "generation", "endgeneration")
# The branch statements that each kind of block allows before its end tag.
_BRANCHES = {"if": ("elif", "else"), "for": ("else",)}


class _ParseError(Exception):
    """A syntax error, whose `args` are its offset in the template and its description."""


class _Token(NamedTuple):
    kind: str  # the name of a group in _TOKEN, or "end"
    text: str
    offset: int


def syntax_error(source: str) -> str | None:
    """Describe the first place at which llama.cpp fails to parse a template, or return None."""
    source = source.partition("\0")[0]
    try:
        _TemplateParser(source).template()
    except _ParseError as error:
        offset, description = error.args
        line = source.count("\n", 0, offset) + 1
        return f"line {line} {description}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def _tokens(source: str) -> Iterator[_Token]:
    """Yield the tokens of all tags, including their delimiters. Text outside tags is skipped."""
    at = 0
    while tag := _TAG.search(source, at):
        if tag[0] == "{#":
            if (end := source.find("#}", tag.end())) < 0:
                raise _ParseError(tag.start(), "opens a comment that never ends")
            at = end + 2
            continue
        yield _Token("punctuation", tag[0][:2], tag.start())
        at, braces, text = tag.end(), 0, ""
        while text not in ("%}", "}}"):
            if not (match := _TOKEN.match(source, at)):
                raise _ParseError(at, _describe_lexing_error(source[at:].lstrip()))
            text, at = match[0].lstrip(), match.end()
            if text == "}}" and braces:  # The first of the two braces ends a dictionary.
                text, at = "}", at - 1
            if text in ("-%}", "-}}"):  # The minus sign only controls whitespace.
                text = text[1:]
            braces += (text == "{") - (text == "}")
            yield _Token(match.lastgroup or "", text, at)
    yield _Token("end", "", len(source))


def _describe_lexing_error(rest: str) -> str:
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
        raise _ParseError(token.offset, f"{found} where {wanted} belongs")

    def template(self) -> None:
        blocks: list[tuple[str, tuple[str, ...]]] = []  # each open block's end tag and branches
        while self.next.kind != "end":
            if self.accept("{{"):
                self.expression()
                self.expect("}}")
                continue
            self.expect("{%")
            name = self.advance()
            end, branches = blocks[-1] if blocks else ("", ())
            if end and name.text == end:
                blocks.pop()
            elif name.text in branches and name.text == "elif":
                self.expression()
            elif name.text in branches:  # No further branch may follow `else`.
                blocks[-1] = end, ()
            elif self.statement(name, end):
                blocks.append((f"end{name.text}", _BRANCHES.get(name.text, ())))
            self.expect("%}")
        if blocks:
            self.fail(repr(blocks[-1][0]))

    def statement(self, name: _Token, end: str) -> bool:
        """Parse a statement after its name, and tell whether it opens a block.

        `end` is the enclosing block's end tag, if any, for the error message.
        """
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
        """Parse any calls, attribute accesses and subscripts after a value."""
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
