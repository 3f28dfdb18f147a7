"""SentencePiece's models and its way with spaces, as the `tokenizers` library has them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from simdrt.tokenizer.hugging_face import steps_of
from simdrt.tokenizer.vocabulary import SPACE_MARK, Kind, Prepend, splits

UNIGRAM = 1  # in a model's `trainer_spec`
EAGER_STEPS: list[dict[str, Any]] = [  # which add a space even before another
    {"type": "Prepend", "prepend": SPACE_MARK},
    {"type": "Replace", "pattern": {"Regex": rf"\A[ {SPACE_MARK}]"}, "content": SPACE_MARK * 2},
]


def converted(model: Any, pieces: Sequence[str], has_symbols: bool) -> Tokenizer:
    """Of a `ModelProto`, with its pieces respelled. With `has_symbols`, a piece may come whole."""
    trained, entries = model.trainer_spec, model.pieces
    if trained.model_type == UNIGRAM:
        scores = [entry.score for entry in entries] + [0.0] * (len(pieces) - len(entries))
        scored = list(zip(pieces, scores, strict=True))
        return Tokenizer(models.Unigram(scored, trained.unk_id, trained.byte_fallback))
    normal = {p: e.score for p, e in zip(pieces, entries, strict=False) if e.type == Kind.NORMAL}
    ids = {piece: token for token, piece in enumerate(pieces)}
    options = {"byte_fallback": trained.byte_fallback, "ignore_merges": has_symbols}
    unknown = pieces[trained.unk_id]
    return Tokenizer(models.BPE(ids, _merges(normal), unk_token=unknown, fuse_unk=True, **options))


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece merges any two pieces that make a third, the best-scoring third first."""
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    return [pair for piece in best_first for pair in splits(piece, scores)]


def normalizing_steps(rules: Any) -> list[Any]:
    """Of a model's `normalizer_spec`."""
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) "), ""))
    return steps


def isolate(inner: Tokenizer, symbols: Sequence[str]) -> None:
    """A model's user-defined symbols merge with nothing."""
    longest_first = sorted(symbols, key=len, reverse=True)
    spelled = ("".join(rf"\x{{{ord(c):x}}}" for c in symbol) for symbol in longest_first)
    cuts = [inner.pre_tokenizer, pre_tokenizers.Split(Regex("|".join(spelled)), "isolated")]
    inner.pre_tokenizer = pre_tokenizers.Sequence(cuts)


def prepend_of(inner: Tokenizer) -> Prepend:
    if any(step in EAGER_STEPS for step in steps_of(inner.normalizer)):
        return Prepend.EVEN_TO_A_SPACE
    schemes = (step.get("prepend_scheme") for step in steps_of(inner.pre_tokenizer))
    return Prepend(next(filter(None, schemes), Prepend.NEVER))


def use_spacing(inner: Tokenizer, prepend: Prepend, first_steps: Sequence[Any] = ()) -> None:
    """In place of its normaliser, its pre-tokenizer and its decoder."""
    steps = [*first_steps]
    if prepend is Prepend.EVEN_TO_A_SPACE:  # which the pre-tokenizer leaves alone
        steps.append(normalizers.Replace(Regex(rf"\A[ {SPACE_MARK}]"), SPACE_MARK * 2))
    inner.normalizer = normalizers.Sequence(steps)
    scheme = Prepend.ALWAYS if prepend is Prepend.EVEN_TO_A_SPACE else prepend
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme.value, split=False)
    inner.decoder = decoders.Sequence([decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback()])
