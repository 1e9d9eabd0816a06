"""From text to a syntax tree, by `spec/plan.lark`, with errors that show the place."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Protocol, cast

from lark import Lark, Token, UnexpectedInput, UnexpectedToken
from lark.indenter import DedentError, Indenter

from lowering.errors import IntentError
from lowering.text.syntax import FIRST_LINE, VERSION

_WORDS = {
    "NAME": "a name", "INT": "a number", "FLOAT": "a number", "STRING": "a string", "_NL": "the end of the line",
    "_INDENT": "an indented line", "_DEDENT": "the end of the block", "$END": "the end of the text",
}  # fmt: skip
_MOST_LISTED = 4
_WIDEST_QUOTE = 100


class Syntax(Protocol):
    """A node of the syntax tree. The rule named `data` says which children are trees, tokens or None."""

    data: str
    children: list[Any]
    meta: Any


@dataclass(frozen=True)
class Document:
    """A text with plain line ends, and the name under which errors report it."""

    name: str
    text: str

    @classmethod
    def of(cls, name: str, text: str) -> Document:
        return cls(name, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).rstrip() + "\n")

    def error(self, message: str, line: int, column: int) -> IntentError:
        lines = self.text.split("\n")[:-1]
        if line > len(lines):
            line, column = len(lines), len(lines[-1]) + 1
        first = max(0, column - _WIDEST_QUOTE)
        quote = "".join(c if c.isprintable() else " " for c in lines[line - 1][first : column + _WIDEST_QUOTE])
        return IntentError(f"{self.name}:{line}:{column}: {message}\n    {quote}\n    {' ' * (column - 1 - first)}^")

    @property
    def notes(self) -> tuple[str, ...]:
        """The comments between the first line and the kernel."""
        heading = re.match(r"\s*.*((?:\n[ \t]*(?:#.*)?)*)", self.text)
        assert heading is not None
        return tuple(note.removeprefix(" ").rstrip() for note in re.findall(r"#(.*)", heading[1]))


class _Indenter(Indenter):
    NL_type, INDENT_type, DEDENT_type = "_NL", "_INDENT", "_DEDENT"
    OPEN_PAREN_types, CLOSE_PAREN_types = ["LPAR", "LSQB"], ["RPAR", "RSQB"]
    tab_len = 8

    def handle_NL(self, token: Token) -> Iterator[Token]:
        try:
            yield from super().handle_NL(token)
        except DedentError:
            raise DedentError(token.end_line, token.end_column) from None

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        """Lark keeps one post-lexer, but an indenter has state, and threads may parse at once."""
        return Indenter.process(_Indenter(), stream)


@functools.cache
def _lark() -> Lark:
    try:
        grammar = (resources.files("intent_spec") / "plan.lark").read_text(encoding="utf-8")
    except ModuleNotFoundError:  # a checkout that is not installed
        grammar = (Path(__file__).parents[2] / "spec" / "plan.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", postlex=_Indenter(), propagate_positions=True)


def _describe(terminal: str) -> str:
    return _WORDS.get(terminal) or repr(_lark().get_terminal(terminal).pattern.value)


def _complaint(error: UnexpectedInput) -> str:
    if not isinstance(error, UnexpectedToken):
        return f"unexpected character {getattr(error, 'char', '')!r}"
    token = error.token
    found = _WORDS[token.type] if token.type[0] in "_$" and token.type in _WORDS else repr(token[:_WIDEST_QUOTE])
    expected = sorted(set(map(_describe, error.expected)))
    if len(expected) > _MOST_LISTED:
        return f"did not expect {found}"
    return f"expected {' or '.join(expected)}, but found {found}"


def syntax_tree(document: Document) -> Syntax:
    version = re.match(r"\s*intent[ \t]+plan[ \t]+([0-9]{1,9})\b", document.text)
    if version is None:
        raise document.error(f"this is not a plan, whose first line is '{FIRST_LINE}'", 1, 1)
    if not 1 <= int(version[1]) <= VERSION:
        message = f"this plan has format {version[1]}, and this Intent reads formats 1 to {VERSION}: upgrade it"
        raise document.error(message, version[0].count("\n") + 1, 1)
    try:
        return cast(Syntax, _lark().parse(document.text))
    except DedentError as error:
        raise document.error("this indentation matches no outer block", *error.args) from None
    except UnexpectedInput as error:
        token = getattr(error, "token", None)
        if token is not None and token.type in ("_INDENT", "_DEDENT", "$END"):
            place = token.end_line or document.text.count("\n") + 1, token.end_column or 1
        else:
            place = error.line, error.column
        raise document.error(_complaint(error), *place) from None
