"""Writes grammars in llguidance's Lark. A terminal may use `&` for "and", and `~` for "not"."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable

from llguidance import LLTokenizer

EMPTY = '""'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def any_of(options: Iterable[str | None]) -> str | None:
    """None stands for what nothing can fit."""
    possible = dict.fromkeys(option or EMPTY for option in options if option is not None)
    return f"({' | '.join(possible)})" if possible else None


def repeated(item: str, least: int, most: int | None) -> str:
    return EMPTY if most == 0 else f"({item}){{{least},{'' if most is None else most}}}"


def is_terminal(expression: str) -> bool:
    return expression.isalnum() and expression.isupper()


class Definitions:
    """A grammar's rules and terminals, one a line.

    A name is a digest of what it stands for, so grammars that are joined share their common lines.
    """

    def __init__(self, subject: str) -> None:
        self._lines: dict[str, None] = {}
        self._subject, self._numbers = _digest(subject), itertools.count()

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def new_name(self) -> str:
        """For a rule that refers to itself."""
        return f"r{self._subject}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self._lines[f"{name}: {body or EMPTY}"] = None
        return name

    def rule(self, body: str) -> str:
        return self.define(f"r{_digest(body)}", body)

    def terminal(self, body: str) -> str:
        """One lexeme. The parser works between lexemes, so a text must be one to be quick."""
        return self.define(f"T{_digest(body).upper()}", body)


def joined(grammars: dict[str, str]) -> str:
    """Of grammars whose first line is their `start`, which gets the name that each has here."""
    renamed = (name + grammar.removeprefix("start") for name, grammar in grammars.items())
    return "\n".join(dict.fromkeys(line for each in renamed for line in each.split("\n")))


@functools.cache
def byte_tokens() -> LLTokenizer:
    """For trying a grammar with no model."""
    return LLTokenizer("byte")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=7).hexdigest()
