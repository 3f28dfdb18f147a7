"""The public face of a loaded model."""

import functools
import itertools
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self, TypedDict, Unpack

import numpy as np

from simdrt.checkpoints.sources import DEFAULT_MODEL, open_tokenizer
from simdrt.checks import spelled_out
from simdrt.engine.engine import Engine
from simdrt.engine.kv_cache import KVCache
from simdrt.formats import FORMATS
from simdrt.generation.drafts import DraftSource
from simdrt.generation.generation import Generation
from simdrt.generation.generator import N_KEPT_CACHES, Generator, Prompt, Session, fitting_ids
from simdrt.generation.options import MAX_REPLY_TOKENS, Given, Options, checked_options
from simdrt.generation.output import Completion, Piece, Reply, Score
from simdrt.generation.sampler import finite, log_softmax
from simdrt.kernels.buffers import PASS_ROWS
from simdrt.kernels.sampling import sample
from simdrt.model.loading import (
    Loading,
    LoadOptions,
    ModelSpec,
    PathLike,
    build_engine,
    empty_weights,
    engine_on,
    resolve,
)
from simdrt.system.memory import require_memory
from simdrt.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from simdrt.model.vision import Vision

TURN_ENDS = "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"
HARMONY_ENDS = "<|return|>", "<|call|>"  # there, <|end|> ends only a part of a turn


class Sampling(TypedDict, total=False):
    """What a prompt and a chat both take. `Model.generate` documents them."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    stop: str | Iterable[str] | None
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    speculate: Annotated[str, "auto"]
    draft: "Model | str | os.PathLike[str] | None"
    json_schema: Any
    regex: str | None
    choices: Iterable[str] | None
    grammar: str | None


class Continuing(Sampling, total=False):
    max_tokens: int | None
    steps: int | None
    ignore_eos: Annotated[bool, False]
    special: Annotated[bool, False]
    suffix: str | None


class Chatting(Sampling, total=False):
    tools: Sequence[Any] | None
    tool_choice: Annotated[str | Mapping[str, Any], "auto"]
    parallel_tool_calls: Annotated[bool, True]
    think: bool | None
    max_tokens: Annotated[int | None, MAX_REPLY_TOKENS]
    seed: int | None


class Model(Generator):
    """Get one from `simdrt.load`. Threads may share it; their passes take turns.

    Its public members are those from `generate` on, and `config`, `tokenizer`, `n_threads` and
    `target`. The others are for the rest of simdrt, and may change in any release.
    """

    def __init__(self, spec: ModelSpec, **start: Any) -> None:
        """`start` is for `Engine`: its `quick_start`, and the kernels that are `postponed`."""
        engine, tokenizer = build_engine(
            Engine, spec, other_kernels=[sample[_is_llama2c(spec)]], **start
        )
        end_ids = spec.end_ids
        if template := spec.chat_template:  # its turns may end otherwise than the model's own
            tags = tokenizer.codec.tags
            ends = HARMONY_ENDS if HARMONY_ENDS[0] in template else TURN_ENDS
            end_ids |= {tags[end] for end in ends if end in template and end in tags}
        load_draft = functools.lru_cache(maxsize=1)(functools.partial(_load_draft, spec, engine))
        self.spec, self._chat_caches = spec, deque[KVCache](maxlen=1)
        sampling, is_llama2c = spec.source.sampling, _is_llama2c(spec)
        super().__init__(engine, tokenizer, end_ids, load_draft, _markers_of, sampling, is_llama2c)
        if spec.options.prompt_cache and not spec.changes_weights:
            from simdrt.model.kept_prompts import prompt_cache_of

            self.prompt_cache = prompt_cache_of(spec, engine)

    def with_engine(self, engine: Engine) -> Self:
        other = super().with_engine(engine)
        other._chat_caches = deque(maxlen=1)
        return other

    @functools.cached_property
    def source(self) -> DraftSource | None:
        """Its own draft head comes before a copy."""
        if not self.spec.checkpoint.open_head:
            return super().source
        from simdrt.model.head import own_source

        return own_source(self.spec, self.engine)

    @functools.cached_property
    def vision(self) -> "Vision":
        from simdrt.model.vision import Vision

        return vars(self).setdefault("vision", Vision(self.spec, self.engine, self.tokenizer))

    def load_draft(self, given: Given) -> None:
        """Now, so that a bad one is no request's fault. It is kept until another is named."""
        if given.get("draft") is not None and given.get("speculate") != "off":
            self.draft_source(given["draft"])

    @spelled_out
    def generate(
        self, prompt: Prompt = "", *, seed: int | None = None, **options: Unpack[Continuing]
    ) -> Completion:
        """Continues a prompt, which is text or token ids.

        max_tokens: new tokens at most; 256 unless `steps` is given.
        steps: positions to run, the prompt included, as llama2.c counts; 0 is the whole context.
        temperature: 0 always takes the likeliest token. The default is 1; with `choices` it is 0,
            unless a seed, a filter or a penalty is given.
        top_k, top_p, min_p: keep the k likeliest tokens; then the fewest whose share passes p; then
            those at least `min_p` times as likely as the first. 0 turns each off. Only `top_p`
            is on by default, at 0.9.
        repeat_penalty: above 1, makes the last 64 tokens less likely.
        frequency_penalty, presence_penalty: subtracted from a token's logit, for each time that it
            has been written, and once if it has.
        seed: any integer repeats; the default is random, and is in the result.
        stop: a text, or several, at which to end.
        ignore_eos: go on past an end-of-text token.
        logprobs: also report each token's log-probability, and this many of the likeliest.
        logit_bias: token id -> a number to add to its logit; -inf bans it.
        speculate: "auto" drafts tokens and checks them, where that is faster; "off" never does.
        draft: a smaller model with the same vocabulary to draft with, or its name. Neither of
            these two changes the output.
        special: control markers in a text prompt are tokens.
        suffix: the text after a gap. A code model then writes what lies between it and the prompt.
        json_schema, regex, choices, grammar: the answer's form; at most one. A schema is a dict or
            a Pydantic class, and a grammar is Lark or GBNF.
        """
        return self.complete([self.generation(prompt, Options.among({**options, "seed": seed}))])[0]

    @spelled_out
    def stream(
        self, prompt: Prompt = "", *, seed: int | None = None, **options: Unpack[Continuing]
    ) -> Iterator[Piece]:
        """As `generate`, a piece at a time. The arguments are checked at once."""
        return self.pieces(self.generation(prompt, Options.among({**options, "seed": seed})))

    @spelled_out
    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        seed: int | Iterable[int | None] | None = None,
        **options: Unpack[Continuing],
    ) -> list[Completion]:
        """What `generate` gives for each prompt, in order, from passes that they share.

        seed: one for all the prompts, or one for each.
        """
        if isinstance(prompts, str | Mapping | Set):
            raise TypeError(f"prompts must be a list of prompts, not a {type(prompts).__name__}")
        given, all_ids = checked_options(options), []
        for index, prompt in enumerate(prompts):
            try:
                all_ids.append(self.prompt_ids(prompt, options["special"], given.get("suffix")))
            except (TypeError, ValueError) as error:
                error.args = (f"prompts[{index}]: {error}",)
                raise
        seeds: list[Any] = [seed] * len(all_ids)
        if isinstance(seed, Iterable) and not isinstance(seed, str | bytes):
            seeds = list(itertools.islice(seed, len(all_ids) + 1))
        if len(seeds) != len(all_ids):
            raise ValueError(f"seed must be one integer, or one for each of {len(all_ids)} prompts")
        seeded = [Options.among(given | {"seed": each}) for each in seeds]
        return self.complete(map(self.generation, all_ids, seeded), n_kept=N_KEPT_CACHES)

    @spelled_out
    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[Chatting]) -> Reply:
        """The assistant's next message. If the last one is the assistant's, it is continued.

        A message's content may have parts such as {"type": "image", "image": path, bytes or PIL}.
        tools: functions, Pydantic classes or OpenAI's tool objects. The caller runs the calls.
        tool_choice: "auto", "none", "required", or the name of the one tool to call once.
        parallel_tool_calls: whether a reply may have several calls.
        think: turns reasoning on or off; the default is the model's.
        max_tokens: None is up to the end of the context.
        The rest are `generate`'s. Sampling that is left at None is what the model recommends, or
        else temperature 0.7, top_k 40 and top_p 0.9. With a form or tools the answer is greedy,
        unless a seed or any sampling is given, or the model reasons.
        """
        from simdrt.chat.turn import reply_of

        generation = self._reply(messages, options)
        for _ in self._chat_pieces(generation):
            pass
        return reply_of(generation)

    @spelled_out
    def stream_chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Unpack[Chatting]
    ) -> Iterator[Piece]:
        """As `chat`, a piece at a time. The last piece has the whole message."""
        return self._chat_pieces(self._reply(messages, options))

    def _reply(self, messages: Any, options: Chatting) -> Generation:
        from simdrt.chat.pictures import with_paths
        from simdrt.chat.turn import Turn  # imports Jinja

        given = {**options, "steps": 0, "continue_final_message": "auto"}
        return Turn(self, with_paths(messages), given).generation()

    def _chat_pieces(self, generation: Generation) -> Iterator[Piece]:
        """The next chat may well start as this one does, so its cache is kept for that."""
        try:
            cache = self._chat_caches.pop()  # a chat in another thread finds none
        except IndexError:
            cache = self.engine.new_cache()
        yield from self.pieces(generation, cache)
        self._chat_caches.append(cache)

    def score(self, prefix: Prompt, continuations: Iterable[Prompt]) -> list[Score]:
        """The log-probability of each continuation after the prefix, which runs once.

        The two are encoded apart. Spaces at the end of a prefix count as the continuations'.
        """
        if isinstance(continuations, str):
            raise TypeError("continuations must be a list of texts, not one text")
        texts, spaces = list(continuations), ""
        if isinstance(prefix, str) and all(isinstance(text, str) for text in texts):
            prefix, spaces = prefix.rstrip(" "), prefix[len(prefix.rstrip(" ")) :]
        engine, prefix_ids = self.engine, self.prompt_ids(prefix)
        endings, is_empty = [], isinstance(prefix, str) and not prefix
        for text in texts:
            if isinstance(text, str):
                starts_the_text = prefix_ids == [self.tokenizer.bos_id] or is_empty
                text = self.tokenizer.codec.encode_continuation(
                    self.short_text(spaces + text), starts_the_text
                )
            endings.append(fitting_ids(text, self.config, n_before=len(prefix_ids)))
        scores, cache = [], engine.new_cache()
        with engine.team.lock:
            after_prefix = log_softmax(engine.feed(cache, prefix_ids))
            cache.snapshot(len(prefix_ids))
            for ids in endings:
                logprobs = [float(after_prefix[ids[0]])]
                for logits in engine.feed_for_every_logit(cache, ids[:-1]):
                    logprobs.append(float(log_softmax(logits)[ids[len(logprobs)]]))
                total = math.fsum(logprobs)
                scores.append(Score(logprob=total, token_logprobs=logprobs, token_ids=ids))
                cache.truncate(len(prefix_ids))
        return scores

    def logits(self, prompt: Prompt) -> np.ndarray:
        """The float32 logits that follow each token, shaped (tokens, vocab_size)."""
        engine, ids = self.engine, self.prompt_ids(prompt)
        n_bytes = len(ids) * self.config.vocab_size * 4
        if len(ids) > PASS_ROWS:
            require_memory(n_bytes, "the array of logits", "feed a session instead")
        out = np.empty((len(ids), self.config.vocab_size), np.float32)
        with engine.team.lock:
            for position, logits in enumerate(engine.feed_for_every_logit(engine.new_cache(), ids)):
                out[position] = logits
        return finite(out)

    def session(self) -> Session:
        """A new, empty sequence with a KV cache of its own."""
        return Session(self.engine)


def _is_llama2c(spec: ModelSpec) -> bool:
    return spec.source.kind == "llama2.c"


def _markers_of(tokenizer: Tokenizer) -> dict[str, int]:
    from simdrt.chat.dialect import markers_of  # imports Jinja

    return markers_of(tokenizer)


@spelled_out
def load(
    model: PathLike = DEFAULT_MODEL,
    *,
    chat_template: PathLike | None = None,
    prompt_cache: PathLike | None = None,
    mmproj: PathLike | None = None,
    image_tokens: int | None = None,
    **options: Unpack[Loading],
) -> Model:
    """Loads a file, a folder, a name in the catalogue or a Hugging Face `owner/repo[:Q4_K_M]`.

    quantize: "f32", "f16", "bf16", "q8_0", "q8_r", "q4_0", "q4_k" or a plug-in's; else as stored.
    pure: quantise the classifier alike; otherwise a coarser format leaves it in q8_0.
    threads: the default depends on the cores and on the model's size.
    tokenizer: a `tokenizer.bin` or a `tokenizer.json`; the default is to look for one.
    context: the most positions, if fewer than the model's.
    lora: a PEFT or GGUF adapter, which is added as the model runs.
    kv_cache: "f32", "f16", "i16" or "q8_0"; by default 16 bits if quantised, else f32.
    chat_template: a Jinja file or a name such as "chatml", in place of the model's own.
    prompt_cache: a folder in which long prompts' state is kept, for this process and later ones.
    mmproj: a GGUF model's vision tower; the default is to look beside the model.
    image_tokens: the most tokens for a picture. Fewer are faster, and show less detail.
    no_fuse: fusions to turn off, or "all".
    target: the instruction set; the default is SIMDRT_TARGET, else this CPU's best.
    progress: show bars on stderr for downloads, a first compilation and long packing.
    """
    own: Any = {"chat_template": chat_template, "prompt_cache": prompt_cache}
    own |= {"mmproj": mmproj, "image_tokens": image_tokens}
    return load_model(LoadOptions(model, **own, **options))


def load_tokenizer(path: PathLike, *, progress: bool = True) -> Tokenizer:
    """Loads a `tokenizer.bin`, a `tokenizer.json`, or the tokenizer of a GGUF file or a folder."""
    return open_tokenizer(path, progress)


def load_model(options: LoadOptions, **start: Any) -> Model:
    def compile_for(expected: ModelSpec) -> None:
        """An engine that never runs has the same kernels, and its weights take no memory."""
        weights = empty_weights(expected)
        engine = engine_on(weights, Engine, expected, [sample[_is_llama2c(expected)]], **start)
        engine.add_plans(wait=True)

    return Model(resolve(options, while_downloading=compile_for), **start)


def _load_draft(main: ModelSpec, engine: Engine, name: str) -> Model | DraftSource:
    """Drafting needs speed more than precision, so float weights are quantised."""
    threads = None if main.gives_way else main.tuning.decode_threads
    options = LoadOptions(
        name, threads=threads, target=main.target.name, progress=main.options.progress
    )
    spec = resolve(options)
    if _is_llama2c(spec):  # which has no tokenizer of its own
        options = replace(options, tokenizer=main.options.tokenizer)
    if not FORMATS[spec.main_format].is_quantized:
        options = replace(options, quantize="q4_0")
    spec = spec if options is spec.options else resolve(options)
    if not spec.checkpoint.is_head:
        return Model(spec)
    from simdrt.model.head import separate_source

    return separate_source(spec, engine)
