"""Turns lines into records, in order, while keeping the model's batch full."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from simdrt.batch.input_file import MAX_LINE_CHARACTERS, Line
from simdrt.batch.job import SAMPLING_KEYS, Job
from simdrt.batch.output_file import Id, Record, failure_record, success_record
from simdrt.chat.turn import Turn, reply_of
from simdrt.checks import RepeatedKey, integer, is_deeper, unique_keys, whole_if_exact
from simdrt.errors import SimdrtError, Unavailable, is_lack_of_memory
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.options import FORM_KINDS, Given, Options
from simdrt.generation.scheduler import MAX_RUNNING, Pending
from simdrt.spelling import did_you_mean
from simdrt.tokenizer.codec import checked_text

CHAT_KEYS = "tools", "tool_choice", "parallel_tool_calls", "continue_final_message"
KEYS = ("prompt", "messages", "id", "seed", *SAMPLING_KEYS, *CHAT_KEYS)
MISPLACED_WITH = {"messages": ["special", "suffix"], "prompt": ["think", *CHAT_KEYS]}

# Python's own limit depends on the caller's stack, and a record must not.
MAX_DEPTH = 32
# An id and a seed go into the record, and readers such as pandas refuse a wider integer.
INTEGER_RANGE = -(2**63), 2**64 - 1
# These two keep the records that wait for their turn small. The second is OpenAI's limit.
MAX_ID_CHARACTERS = 1024
MAX_LOGPROBS = 20

# Records that are ready wait behind a slow line. With this many, the batch stays full beside a
# line 64 times as long as the others; and a kill costs no more work than this.
MAX_LINES_AHEAD = 64 * MAX_RUNNING


def answer(model: Generator, job: Job, lines: Iterable[Line]) -> Iterator[Record]:
    def start(line: Line) -> Pending[Record]:
        id = None
        try:
            request = _parse(line)
            id = _id_of(request)
            generation = _generation_of(request, model, job.flags, job.seed_for(line))
        except (ValueError, TypeError, OverflowError, SimdrtError, MemoryError) as error:
            record = failure(line, id, error)
            return None, lambda: record
        return generation, lambda: finish(line, id, generation)

    def finish(line: Line, id: Id | None, generation: Generation) -> Record:
        if generation.error:
            return failure(line, id, generation.error)
        return success_record(job, line, id, reply_of(generation))

    def failure(line: Line, id: Id | None, error: Exception) -> Record:
        if isinstance(error, Unavailable) or is_lack_of_memory(error):  # and a record is for good
            cause = error if isinstance(error, Unavailable) else "not enough memory"
            raise Unavailable(f"line {line.number}: {cause}; the same command resumes the job")
        return failure_record(job, line, id, error)

    return model.scheduler().run_in_order(map(start, lines), MAX_LINES_AHEAD)


def _parse(line: Line) -> Given:
    """The line's object. A null counts as a missing key, since tables write empty cells so."""
    if line.is_too_long:
        raise ValueError(f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters")
    too_deep = f"the line is nested over {MAX_DEPTH} levels deep"
    try:
        line.text.encode()
        value = json.loads(line.text, object_pairs_hook=unique_keys)
    except UnicodeEncodeError:
        raise ValueError("the line is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"the line is not JSON: {error.msg}: character {error.colno}") from None
    except RepeatedKey as error:
        raise ValueError(f"the key {error.args[0]!r} is given twice") from None
    except RecursionError:
        raise ValueError(too_deep) from None
    if is_deeper(value, MAX_DEPTH):
        raise ValueError(too_deep)
    if not isinstance(value, dict):
        raise TypeError('the line must be a JSON object, such as {"prompt": "Once"}')
    if isinstance(ids := value.get("prompt"), list):
        value["prompt"] = list(map(whole_if_exact, ids))
    # No deeper: in a message, a tool or a schema, 8.0 is text for the model to read.
    return {key: whole_if_exact(item) for key, item in value.items() if item is not None}


def _id_of(request: Given) -> Id | None:
    match value := request.get("id"):
        case None:
            return None
        case str() if len(value) <= MAX_ID_CHARACTERS:
            return checked_text(value)
        case int():
            return integer("id", value, *INTEGER_RANGE)
        case float() if math.isfinite(value):
            return value
    raise ValueError(
        f"id must be a finite number or a text of at most {MAX_ID_CHARACTERS} characters"
    )


def _generation_of(request: Given, model: Generator, flags: Given, seed: int) -> Generation:
    """`seed` is for a line that has none. A bad line raises ValueError or TypeError."""
    given = _given(request, flags)
    seed = integer("seed", request.get("seed", seed), *INTEGER_RANGE)
    if ("prompt" in request) == ("messages" in request):
        raise ValueError("the line must have either prompt or messages")
    kind = "messages" if "messages" in request else "prompt"
    for key in MISPLACED_WITH[kind]:
        if key in request:
            raise ValueError(f"{key} does not go with {kind}")
    if kind == "messages":
        return Turn(model, request["messages"], given).generation(seed)
    if not isinstance(request["prompt"], str | list):
        raise TypeError("prompt must be a text or a list of token ids")
    return model.generation(request["prompt"], replace(Options.among(given), seed=seed))


def _given(request: Given, flags: Given) -> Given:
    for key in request:
        if key not in KEYS:
            hint = did_you_mean(key, KEYS) or f"; use {', '.join(KEYS)}"
            raise ValueError(f"unknown key {key!r}{hint}")
    if request.keys() & FORM_KINDS:  # the line's form replaces the job's
        flags = {**flags, **dict.fromkeys(FORM_KINDS)}
    given = {**flags, **request}
    if not isinstance(request.get("stop", ""), str | list):
        raise TypeError("stop must be a text or a list of texts")
    if isinstance(biases := request.get("logit_bias"), dict):  # JSON's keys are always texts
        given["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in biases.items()}
    if not isinstance(logprobs := request.get("logprobs", 0), bool):
        integer("logprobs", logprobs, 0, MAX_LOGPROBS)
    return given
