"""The vocabulary in a GGUF file, by llama.cpp's conventions."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from simdrt.errors import SimdrtError
from simdrt.files.gguf import GgufFile, LongArray, under
from simdrt.settings import typed
from simdrt.tokenizer.filling import ENDS, ROLES, by_spelling, known_markers
from simdrt.tokenizer.vocabulary import SPACE_MARK, Kind, Prepend, Scheme, Vocabulary

if TYPE_CHECKING:
    from gguf import GGUFWriter

GROUP = "tokenizer.ggml"
NFC_KEY = "normalizer.nfc"
TEMPLATE_KEY, DESCRIPTION_KEY = "tokenizer.chat_template", "tokenizer.huggingface.json"
OWN_GROUP = "tokenizer.simdrt"  # for what llama.cpp has no key for
# Besides BOS and EOS, by a template's names.
NAMED_KEYS = {"unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
END_KEYS = "eos", "eot", "eom"
# Many files list one end token only, so llama.cpp also stops at these.
END_MARKERS = "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"
# By architecture, since another model's vocabulary may have the same spellings for other uses.
OWN_END_MARKERS = {
    "gemma3": ("<eos>", "<end_of_turn>"),
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
    "gpt-oss": ("<|return|>", "<|call|>"),
    "phi3": ("<|end|>", "</s>"),
}
BOS_RULES = "llama-bpe", "tekken"  # with these a text starts with BOS, unless the file says not
PHI_3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"  # its other markers swallow whitespace

# Other names of the rules by which byte-level BPE cuts text into words.
_OTHER_NAMES = {
    "gpt-2": "phi-2 mellum exaone4 granite-docling roberta-bpe a.x-4.0 gigachat trillion mpt olmo "
    "modern-bert",
    "smollm": "starcoder refact codeshell minerva-7b mellum2 command-r exaone",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "qwen2": "deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge",
    "tekken": "pixtral",
    "gpt-4o": "llama4 kanana2 talkie",
}
RULE_ALIASES = {alias: rule for rule, names in _OTHER_NAMES.items() for alias in names.split()}


def read_vocabulary(file: GgufFile) -> Vocabulary:
    listed = {k: v.data for k, v in file.settings.items() if isinstance(v, LongArray)}
    file = file._replace(settings=file.settings | listed)
    architecture = typed(file.settings, "general.architecture", str)
    end_markers = {*END_MARKERS, *OWN_END_MARKERS.get(architecture, ())}
    guessed = _by_conventions(file, architecture, end_markers)
    return _as_written(guessed, file, end_markers) if under(file.settings, OWN_GROUP) else guessed


def _as_written(guessed: Vocabulary, file: GgufFile, end_markers: set[str]) -> Vocabulary:
    """`add_vocabulary` leaves nothing to be guessed or mended."""
    settings, own = under(file.settings, GROUP), under(file.settings, OWN_GROUP)
    tokens, keys = range(len(guessed.pieces)), [f"{key}_token_id" for key in END_KEYS]
    ends, strips_after = (typed(own, key, list, []) for key in ("end_ids", "rstrip_ids"))
    prepend, names = typed(own, "prepend", str), under(own, "special")
    if prepend not in (None, *Prepend) or not all(type(t) is int and t in tokens for t in ends):
        raise SimdrtError(f"its {OWN_GROUP}.* settings are damaged")
    ends[: len(keys)] = [settings[key] for key in keys if settings.get(key) in tokens]  # if edited
    ends += [end for end in guessed.end_ids if guessed.pieces[end] in end_markers]
    return replace(
        guessed,
        kinds=settings.get("token_type", guessed.kinds),
        uses_nfc=typed(settings, NFC_KEY, bool, False),
        bos_id=guessed.bos_id if "bos_token_id" in settings else None,
        end_ids=tuple(dict.fromkeys(ends)),
        adds_bos=typed(settings, "add_bos_token", bool, False),
        prepend=Prepend(prepend) if prepend else None,
        strips_after=frozenset(strips_after),
        special_tokens={name: typed(names, name, str) for name in names},
        description=typed(file.settings, DESCRIPTION_KEY, str),
    )


def _by_conventions(file: GgufFile, architecture: str, end_markers: set[str]) -> Vocabulary:
    settings, templates = under(file.settings, GROUP), under(file.settings, TEMPLATE_KEY)
    model = typed(settings, "model", str)

    def array(key: str, *kinds: type, filler: object = None) -> list[Any]:
        """With a `filler`, it has a value for each token."""
        values = typed(settings, key, list, [] if filler is None else [filler] * len(pieces))
        is_whole = filler is None or len(values) == len(pieces)
        if not is_whole or (values and type(values[0]) not in kinds):
            raise SimdrtError(f"the tokenizer's {key} are damaged")
        return list(values)

    def token(key: str, default: int | None = None) -> int | None:
        found = typed(settings, f"{key}_token_id", int, default)
        return found if found is not None and 0 <= found < len(pieces) else None

    pieces, is_sentencepiece = array("tokens", str), model == Scheme.SENTENCEPIECE
    kinds, rule = array("token_type", int, filler=int(Kind.NORMAL)), typed(settings, "pre", str)
    is_nfc = RULE_ALIASES.get(rule, rule) == "qwen2" or rule == "modern-bert"
    rule = RULE_ALIASES.get(rule, rule)
    ends = [token(key, 2 if is_sentencepiece and key == "eos" else None) for key in END_KEYS]
    ends += [token for token, piece in enumerate(pieces) if piece in end_markers]
    bos_id = token("bos", 1 if is_sentencepiece else None)
    closing_id = ends[0] if typed(settings, "add_eos_token", bool) else None
    if is_wordpiece := model == Scheme.WORDPIECE:
        bos_id = token("bos", token("cls", 101))
        closing_id = token("seperator", 102)  # llama.cpp's spelling
    usual_unknown = 100 if is_wordpiece else 2
    unknown_id = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else usual_unknown
    lowercases = typed(settings, "normalizer.lowercase", bool, True)
    for marker in bos_id, *ends:  # files often give these the wrong type
        if marker is not None and (
            kinds[marker] == Kind.USER_DEFINED or pieces[marker] in end_markers
        ):
            kinds[marker] = Kind.CONTROL
    fill_ids = {role: t for role in ROLES if (t := token(f"fim_{role}")) is not None}
    tags = by_spelling((t, piece) for t, piece in enumerate(pieces) if piece.endswith(">"))
    if markers := known_markers(tags) | fill_ids:  # Code Llama's files have them as plain tokens
        for marker in *markers.values(), *(tags[end] for end in ENDS if end in tags):
            kinds[marker] = Kind.CONTROL if kinds[marker] == Kind.NORMAL else kinds[marker]
    adds_space = model in (Scheme.SENTENCEPIECE, Scheme.UNIGRAM)
    adds_bos = typed(settings, "add_bos_token", bool, is_sentencepiece or rule in BOS_RULES)
    is_phi_3 = is_sentencepiece and architecture == "phi3"
    named = {"bos": bos_id, "eos": next((end for end in ends if end is not None), None)}
    named |= {name: token(key) for name, key in NAMED_KEYS.items()}
    return Vocabulary(
        model=model,
        pieces=pieces,
        kinds=kinds,
        scores=list(map(float, array("scores", float, int, filler=0.0))),
        merges=array("merges", str),
        split_rule=rule,
        uses_nfc=is_nfc or typed(settings, NFC_KEY, bool, False),
        bos_id=bos_id,
        end_ids=tuple(dict.fromkeys(end for end in ends if end is not None)),
        adds_bos=adds_bos or is_wordpiece or model == Scheme.GEMMA_4,  # whose early files deny it
        adds_space=adds_space and typed(settings, "add_space_prefix", bool, True),
        strips_after=frozenset(
            token
            for token, kind in enumerate(kinds if is_phi_3 else [])
            if kind in (Kind.CONTROL, Kind.USER_DEFINED) and pieces[token] not in PHI_3_UNSTRIPPED
        ),
        chat_template=typed(file.settings, TEMPLATE_KEY, str),
        other_templates={name: typed(templates, name, str) for name in templates},
        special_tokens={f"{name}_token": pieces[t] for name, t in named.items() if t is not None},
        fill_ids=fill_ids,
        closing_id=closing_id,
        unknown_id=token("unknown", unknown_id) or 0,
        lowercases=lowercases,
        strips_accents=typed(settings, "normalizer.strip_accents", bool, lowercases),
        character_map=bytes(byte & 0xFF for byte in array("precompiled_charsmap", int)),
    )


def add_vocabulary(writer: "GGUFWriter", vocabulary: Vocabulary, size: int) -> None:
    vocabulary = replace(vocabulary, end_ids=tuple(t for t in vocabulary.end_ids if 0 <= t < size))
    padding = range(len(vocabulary.pieces), size)  # GGUF has a token for every row of the embedding
    pieces = [*vocabulary.pieces, *(f"[PAD{token}]" for token in padding)]
    for token, kind in enumerate(vocabulary.kinds):
        if kind == Kind.USER_DEFINED and vocabulary.model == Scheme.SENTENCEPIECE:
            pieces[token] = pieces[token].replace(SPACE_MARK, " ")  # llama.cpp takes them literally
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.split_rule or "default")
    writer.add_token_list([piece.encode("utf-8", "surrogateescape") for piece in pieces])
    writer.add_token_types([*map(int, vocabulary.kinds), *[int(Kind.UNUSED)] * len(padding)])
    if vocabulary.model != Scheme.BYTE_LEVEL:
        writer.add_token_scores([*vocabulary.scores, *[0.0] * len(padding)])
        writer.add_add_space_prefix(vocabulary.adds_space)
    if vocabulary.model in (Scheme.UNIGRAM, Scheme.WORDPIECE):
        writer.add_unk_token_id(vocabulary.unknown_id)
    elif vocabulary.model != Scheme.SENTENCEPIECE:
        writer.add_token_merges(vocabulary.merges)
    if vocabulary.uses_nfc:
        writer.add_bool(f"{GROUP}.{NFC_KEY}", True)
    if vocabulary.bos_id is not None:
        writer.add_bos_token_id(vocabulary.bos_id)
    writer.add_add_bos_token(vocabulary.adds_bos)
    for key, token in zip(END_KEYS, vocabulary.end_ids, strict=False):
        writer.add_uint32(f"{GROUP}.{key}_token_id", token)
    for role, token in vocabulary.fill_ids.items():
        writer.add_uint32(f"{GROUP}.fim_{role}_token_id", token)
    writer.add_string(TEMPLATE_KEY, vocabulary.chat_template or "")  # empty ones are left out
    writer.add_array(f"{TEMPLATE_KEY}s", [*vocabulary.other_templates])
    for name, template in vocabulary.other_templates.items():
        writer.add_string(f"{TEMPLATE_KEY}.{name}", template)
    writer.add_string(DESCRIPTION_KEY, vocabulary.description or "")

    writer.add_uint32(f"{OWN_GROUP}.version", 1)  # so that there is always one
    writer.add_array(f"{OWN_GROUP}.end_ids", [*vocabulary.end_ids])
    writer.add_array(f"{OWN_GROUP}.rstrip_ids", sorted(vocabulary.strips_after))
    writer.add_string(f"{OWN_GROUP}.prepend", str(vocabulary.prepend or ""))
    for name, spelling in vocabulary.special_tokens.items():
        writer.add_string(f"{OWN_GROUP}.special.{name}", spelling)
