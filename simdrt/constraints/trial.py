"""Tries each new form in another process, which may crash or hang where this one must not.

Some small forms take llguidance minutes, such as a `multipleOf` of 1234567, and a long chain of
rules overflows its stack. No list of limits would catch them all.
"""

import atexit
import contextlib
import faulthandler
import json
import re
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import jsonschema_rs
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from simdrt.constraints import schemas
from simdrt.errors import Unavailable
from simdrt.system import forks
from simdrt.system.children import child_environment

MAX_SECONDS = 2  # a schema of 3,000 properties takes under one
TIMED_OUT = 1  # faulthandler's exit code
STACK_BYTES = 2**20  # no more than any thread of ours has, so what fits here fits there
MAX_FORCED_BYTES = 10_000  # in a row; more is a rule that never ends
MAX_CHILDREN, MAX_IDLE = 8, 2  # each takes about 30 MB
LIMITS = LLParserLimits(verbose_errors=False)

# llguidance's messages, and ours for them.
WORDINGS = {
    r"^at \d+\(\d+\): failed to compile JSON schema: ": "",
    r"(?s)\n +\d+ \| .*|\n<non-verbose/>": "",  # it quotes the grammar that we wrote
    r"Unimplemented keys": "unsupported keywords",
    r"Unsatisfiable schema": "nothing can fit it",
    r"NoExtension\w*": "nothing can fit it",
    r"(?s)Resource ('.*?') is not present.*": r"\1 is outside the schema, and is never fetched",
    r"(?s)oneOf constraints are not supported.*": "the cases of a oneOf may overlap; use anyOf",
    r"(?s)Failed to generate regex for \w+ range.*": "a number's bounds are too large or too fine",
    r"^at 1\(8\): (?=invalid regex)": "",
    r'is not a "regex"': "is invalid, too large, or has a look-around or a back-reference",
}


class Candidate(NamedTuple):
    lark: str
    schema: str | None = None
    # `oneOf` is accepted where its cases cannot overlap. That must hold before they are closed.
    unclosed_lark: str | None = None


_idle: list[subprocess.Popen[str]] = []
_places = threading.BoundedSemaphore(MAX_CHILDREN)


def _forget_children() -> None:
    global _places
    _idle.clear()
    _places = threading.BoundedSemaphore(MAX_CHILDREN)


forks.after_fork(_forget_children)


def require_usable(candidate: Candidate) -> None:
    """Any thread may call it: each trial has a child to itself."""
    with _places:
        if problem := _problem_with(candidate):
            raise ValueError(problem)


def _problem_with(candidate: Candidate) -> str:
    child = _child()
    assert child.stdin and child.stdout
    try:
        print(json.dumps(candidate), file=child.stdin, flush=True)
        answer = child.stdout.readline()
    except BaseException:
        _end(child)
        raise
    if not answer:
        has_timed_out = child.wait() == TIMED_OUT
        _end(child)
        cause = (
            f"takes over {MAX_SECONDS} seconds to compile"
            if has_timed_out
            else "nests too deeply, or needs too much memory"
        )
        return f"it is too complex: it {cause}"
    if len(_idle) < MAX_IDLE:
        _idle.append(child)
    else:
        _end(child)
    return json.loads(answer)


def _child() -> subprocess.Popen[str]:
    with contextlib.suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=child_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    assert child.stdout
    if not child.stdout.readline():
        _end(child)
        raise Unavailable(f"cannot start {sys.executable}, which checks the form of an answer")
    return child


def _end(child: subprocess.Popen[str]) -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())


def _serve() -> None:
    """The child's loop. Its watchdog is a C thread, which needs no GIL and no living parent."""
    print("ready", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        try:
            _try(Candidate(*json.loads(line)))
            problem = ""
        except ValueError as error:
            problem = schemas.explained(error)
        faulthandler.cancel_dump_traceback_later()
        for theirs, ours in WORDINGS.items():
            problem = re.sub(theirs, ours, problem)
        print(json.dumps(problem), flush=True)


def _try(candidate: Candidate) -> None:
    if candidate.schema:
        schemas.validator(candidate.schema)  # which checks it against the specification
    for lark in filter(None, [candidate.unclosed_lark, candidate.lark]):
        matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0, limits=LIMITS)
        n_forced = len(matcher.compute_ff_bytes())
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
    if candidate.schema and "$ref" in candidate.schema and _is_endless(candidate.schema):
        raise ValueError("nothing can fit it: a required part refers to itself without end")
    if n_forced > MAX_FORCED_BYTES:
        raise ValueError(f"it never ends, or fixes over {MAX_FORCED_BYTES:,} bytes in a row")


def _is_endless(schema: str) -> bool:
    canonical = jsonschema_rs.canonicalize(json.loads(schema), offline=True)
    return canonical.satisfiability() == jsonschema_rs.canonical.Satisfiability.NO


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C in a chat reaches us too
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
