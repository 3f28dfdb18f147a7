"""The form that an answer must have. Each kind becomes a grammar in llguidance's Lark."""

import functools
import json
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from simdrt.constraints import schemas
from simdrt.constraints.trial import Candidate, require_usable

logger = logging.getLogger(__name__)

MAX_CHARACTERS = 200_000  # of any form; the largest schemas in common use have a tenth of that
N_REMEMBERED = 256  # a job or a client uses the same few forms again and again

# A rule's options that would change the sampling, or take tokens back.
SAMPLING_OPTION = re.compile(
    r"^[\s?!]*[\w-]+\s*\[[^\]\n]*?\b(temperature|max_tokens|stop)\s*=", re.M
)
GBNF_ROOT = re.compile(r"^\s*root\s*::=", re.M)
LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/')


class Form(NamedTuple):
    lark: str
    schema: str | None = None  # as JSON, if that is where it came from
    python_type: Any = None  # that the schema describes


def form_of(kind: str, given: str | Sequence[str], python_type: Any = None) -> Form:
    """`kind` is the option's name. One that cannot be used raises ValueError, with the cause."""
    return _form_of(kind, given)._replace(python_type=python_type)


@functools.lru_cache(N_REMEMBERED)
def _form_of(kind: str, given: str | Sequence[str]) -> Form:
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
    if schemas.is_mistaken(schema):
        logger.warning("any JSON fits this schema, since it has none of JSON Schema's keywords")
    simpler = schemas.simplified(schema)
    return Candidate(
        schemas.lark_of(schemas.closed(simpler)), json.dumps(schema), schemas.lark_of(simpler)
    )


def _from_unenforced_schema(text: str) -> Candidate:
    """Only a validator will read it, so any keyword will do."""
    return Candidate("start: /.*/", json.dumps(schemas.parse(text)))


def _from_regex(regex: str) -> Candidate:
    # Respelling it for Lark would change the meaning of these two.
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise ValueError("it ends with a backslash that escapes nothing")
    if "\n" in regex and re.search(r"\(\?[a-zA-Z]*x", regex):
        raise ValueError("with the flag x, it must be on one line")
    # Digits are ASCII, as whoever will call int() on them expects.
    return Candidate(f"start: /{llguidance.regex_to_lark(regex, 'd') or '()'}/")


def _from_choices(choices: Sequence[str]) -> Candidate:
    alternatives = " | ".join(literal(choice) or '""' for choice in choices)
    return Candidate(f"start: CHOICE\nCHOICE: {alternatives}")


def _from_grammar(grammar: str) -> Candidate:
    lark = _from_gbnf(grammar) if GBNF_ROOT.search(grammar) else grammar
    skeleton = LITERAL_OR_COMMENT.sub("", lark)
    if not re.search(r"^[\s?!]*start\b(?!\s*::=)", skeleton, re.M):
        raise ValueError("it has neither Lark's rule `start:` nor GBNF's `root ::=`")
    if found := SAMPLING_OPTION.search(skeleton):
        raise ValueError(f"the rule option {found[1]} is not supported")
    if "<" in skeleton:
        raise ValueError("it names a token in angle brackets, which is not supported")
    return Candidate(lark)


def _from_gbnf(grammar: str) -> str:
    """GBNF has no lexer, and Lark's takes the longest match. One terminal is free of that."""
    try:
        lark = gbnf_to_lark(grammar)
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"it is not GBNF: {error}") from None
    lark = LITERAL_OR_COMMENT.sub(lambda found: "/(?s:.)/" if found[0] == "/./" else found[0], lark)
    rules = re.findall(r"\b[a-z]\w*", LITERAL_OR_COMMENT.sub("", lark).replace("%llguidance", ""))
    if rules == ["start"]:  # only recursion needs a rule
        return re.sub(r"^start:", "start: THE_ROOT_\nTHE_ROOT_:", lark, flags=re.M)
    return lark


CANDIDATES: dict[str, Callable[..., Candidate]] = {
    "json_schema": _from_schema,
    "unenforced_schema": _from_unenforced_schema,
    "regex": _from_regex,
    "choices": _from_choices,
    "grammar": _from_grammar,
}
