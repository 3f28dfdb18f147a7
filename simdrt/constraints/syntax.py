"""How a JSON value is written: as JSON, or as some models write a call's arguments."""

import re
from typing import NamedTuple

from simdrt.constraints.strings import JSON_ESCAPES, PYTHON_ESCAPES, Quoting

QUOTE_RULE = "quote"  # a quotation mark that is a token, so the grammar's user defines it

_CONTROLS = "".join(map(chr, range(0x20)))
_JSON_TEXT = Quoting('"', '"', _CONTROLS + '"\\', (*JSON_ESCAPES, "u"))
_QUOTED = tuple(Quoting(m, m, f"{_CONTROLS}{m}\\", (*PYTHON_ESCAPES, *"xuU")) for m in "\"'")
_PYTHON_TEXTS = tuple(  # templates leave line ends and tabs as they are
    each._replace(unwritable=re.sub("[\n\t]", "", each.unwritable)) for each in _QUOTED
)
_TOKEN_QUOTED = Quoting(QUOTE_RULE, QUOTE_RULE)
_BARE_KEY = Quoting(
    shape=r"""/[^\s:,{}"'<][^:]*/""",
    # As in a URL, xml:lang or 12:30. Other digits after a colon begin the value.
    tail=r"""(":" /[a-zA-Z\/][^\s:,{}\[\]]*|[0-9]{2}/)*""",
)


def _with_no_line_from(tag: str) -> str:
    """With `~`, llguidance would try every length of a bounded text to see that it has ended."""
    line = r"[^\s\S]"
    for character in reversed([rf"\x{code:x}" for code in tag.encode()]):
        line = rf"([^{character}\n].*|{character}{line})?"
    return rf"/.*(\n{line})*/"


_XML_TEXT = Quoting(closing="\n</parameter>\n", shape=_with_no_line_from("</parameter>"))


class Syntax(NamedTuple):
    """With one way to space a value, all that stands between its parts is forced."""

    texts: tuple[Quoting, ...]
    keys: tuple[Quoting, ...]
    comma: str = ", "
    colon: str = ": "
    braces: tuple[str, str] = "{", "}"
    has_python_words: bool = True  # True, False and None
    ending: str = ""  # of each value, where a text has no quotes
    inside: "Syntax | None" = None  # of an object's values, if it is another


_PYTHON = Syntax(_PYTHON_TEXTS, _PYTHON_TEXTS)
_BARE_KEYS = Syntax((_TOKEN_QUOTED,), (_BARE_KEY, _TOKEN_QUOTED), ",", ":")
_ARGUMENT_KEYS = Quoting(shape=r"""/[^\s=,(){}"'][^=()]*/"""), *_PYTHON_TEXTS
_XML_KEYS = (Quoting("<parameter=", ">\n", shape=r"/[^>\n]+/"),)
_XML_VALUE = Syntax((_XML_TEXT,), (), ending=_XML_TEXT.closing, inside=Syntax(_QUOTED, _QUOTED))

SYNTAXES = {
    "json": Syntax((_JSON_TEXT,), (_JSON_TEXT,), has_python_words=False),
    "python": Syntax((), _ARGUMENT_KEYS, colon="=", braces=("", ""), inside=_PYTHON),
    "bare_keys": _BARE_KEYS._replace(braces=("", ""), inside=_BARE_KEYS),
    "xml": Syntax((), _XML_KEYS, "", "", ("", ""), inside=_XML_VALUE),
}
