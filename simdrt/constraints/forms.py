"""The form that an answer must have. Each kind becomes a grammar in llguidance's Lark."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from simdrt.constraints import schemas
from simdrt.constraints.trial import Candidate, require_usable

MAX_CHARACTERS = 200_000  # of any form; the largest schemas in common use have a tenth of that
N_REMEMBERED = 256  # a job or a client uses the same few forms again and again

# A rule's options that would change the sampling, or take tokens back.
SAMPLING_OPTION = re.compile(
    r"^[\s?!]*[\w-]+\s*\[[^\]\n]*?\b(temperature|max_tokens|stop)\s*=", re.M
)


class Form(NamedTuple):
    lark: str
    schema: str | None = None  # as JSON, if that is where it came from


@functools.lru_cache(N_REMEMBERED)
def form_of(kind: str, given: str | Sequence[str]) -> Form:
    """`kind` is the option's name. One that cannot be used raises ValueError, with the cause."""
    if (
        len(given) if isinstance(given, str) else sum(map(len, given)) + len(given)
    ) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    require_usable(candidate := CANDIDATES[kind](given))
    return Form(candidate.lark, candidate.schema)


def literal(text: str) -> str:
    """As Lark spells it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _from_schema(text: str) -> Candidate:
    schema = schemas.parse(text)
    return Candidate(schemas.lark_of(schemas.closed(schema)), text, schemas.lark_of(schema))


def _from_unenforced_schema(text: str) -> Candidate:
    """Only a validator will read it, so any keyword will do."""
    schemas.parse(text)
    return Candidate("start: /.*/", text)


def _from_regex(regex: str) -> Candidate:
    # Digits are ASCII, as whoever will call int() on them expects.
    return Candidate(f"start: /{llguidance.regex_to_lark(regex, 'd') or '()'}/")


def _from_choices(choices: Sequence[str]) -> Candidate:
    alternatives = " | ".join(literal(choice) or '""' for choice in choices)
    return Candidate(f"start: CHOICE\nCHOICE: {alternatives}")


def _from_grammar(grammar: str) -> Candidate:
    try:
        lark = any_to_lark(grammar)
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"it has no Lark rule `start:`, and is not GBNF: {error}") from None
    if found := SAMPLING_OPTION.search(lark):
        raise ValueError(f"the rule option {found[1]} is not supported")
    return Candidate(lark)


CANDIDATES: dict[str, Callable[..., Candidate]] = {
    "json_schema": _from_schema,
    "unenforced_schema": _from_unenforced_schema,
    "regex": _from_regex,
    "choices": _from_choices,
    "grammar": _from_grammar,
}
