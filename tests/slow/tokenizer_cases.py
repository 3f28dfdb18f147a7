"""Seeded folders with every kind of tokenizer, setting and template. Nothing of simdrt is used."""

import functools
import io
import json
import random

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors
from tokenizers import normalizers as N
from tokenizers import pre_tokenizers as P

MARK = "\N{LOWER ONE EIGHTH BLOCK}"
WORDS = (  # noqa: SIM905
    "the then there other mother a an and banana cat cats Hello hello HELLO world user assistant "
    "system it's I'M don't café cafe\u0301 naïve ﬁne ① Ｆｕｌｌ 東京 🦙 1 12 12345 3.14 x=y {a} "  # noqa: RUF001
    ". , ? ! ... -- <b> < > | [ ] tea"
).split()
GAPS = [*[" "] * 8, "", "", "  ", "   ", "\n", "\n\n", " \n", "\t", "\r\n", "\xa0", MARK]
CONTROLS = "<|im_start|>", "<|im_end|>", "<|end|>", "[INST]", "<｜begin▁of▁turn｜>", "<image>"  # noqa: RUF001
ORDINARY = "<think>", "</think>", "<w>", "tea", "Zebra", "two words", "\n\n", "<tool_call>"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GENERIC = "PreTrainedTokenizerFast", "TokenizersBackend"
NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")]

TURNS = [
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}",
    "{% for m in messages %}[INST] {{ m['content'] | trim }} {{ eos_token }}\nand{% endfor %}",
    "{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
    "  {{- m.role | upper }}: {{ m.content }} <|end|> \n"
    "  {% if loop.index > 2 %}{% break %}{% endif %}\n{% endfor %}",
    "{% set n = 0 %}{% for m in messages %}{% generation %}{% set n = 1 %}{{ m.content }}"
    "{{ eos_token }}{% endgeneration %}{{ n }}{% endfor %}",
    "{% set ns = namespace(n=0) %}{% macro turn(m) %}<｜begin▁of▁turn｜>{{ m.content }}"  # noqa: RUF001
    "{% endmacro %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{{ turn(m) }}{% endfor %}"
    "{{ ns.n }}",
]
EXTRAS = [
    *("{{ " + name + " }}" for name in (*NAMES, "image_token", "boi_token")),
    *("{{ " + name + " is defined }}" for name in (*NAMES, "image_token", "tools", "documents")),
    "{{ additional_special_tokens }}{{ extra_special_tokens }}",
    "{{ strftime_now('%Y') }}",
    "{{ tools | tojson }}",
    "{{ tools | tojson(indent=2, sort_keys=true) }}",
    "{{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}",
    "{{ documents | tojson(false, 1) }}",
    "{% for d in documents or [] %}{{ d.title }}: {{ d.text }}\n{% endfor %}",
    "{{ messages[-1] }}{{ dict(a=1) }}{{ range(3) | list }}{{ '-' * 3 }}{{ 2 ** 3 }}",
    "{% for m in messages %}{{ m.reasoning_content }}{{ m.thinking }}{{ 'name' in m }}{% endfor %}",
    "{{ enable_thinking is defined and enable_thinking }}",
    "{% if messages | length > 3 %}{{ raise_exception('Too many') }}{% endif %}",
]


def text(rng, more=(), n_words=8):
    words = [*WORDS, *more, *more, *more]
    parts = (rng.choice(GAPS) + rng.choice(words) for _ in range(rng.randint(0, n_words)))
    return "".join(parts)[rng.randint(0, 1) :] + rng.choice(["", "", *GAPS])


def corpus():
    rng = random.Random(0)
    return [text(rng, n_words=20).replace("🦙", "").replace(MARK, " ") for _ in range(300)]


@functools.cache
def trained_sentencepiece(kind, byte_fallback, normalization, symbols):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=(file := io.BytesIO()),
        model_type=kind,
        vocab_size=140 + 256 * byte_fallback,
        hard_vocab_limit=False,
        byte_fallback=byte_fallback,
        normalization_rule_name=normalization,
        remove_extra_whitespaces=normalization != "identity",
        user_defined_symbols=list(symbols),
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return file.getvalue()


@functools.cache
def trained_bytes():
    """The pieces and merges of a byte-level BPE. The library's trainer is not repeatable."""
    words = [[*word] for line in corpus() for word, _ in P.ByteLevel().pre_tokenize_str(line)][:900]
    pieces, merges, rng = sorted(P.ByteLevel.alphabet()), [], random.Random(0)
    while len(merges) < 120:
        word = rng.choice([word for word in words if len(word) > 1])
        pair = tuple(word[(place := rng.randrange(len(word) - 1)) : place + 2])
        if "".join(pair) not in pieces:
            pieces.append("".join(pair))
            merges.append(pair)
        for word in words:
            for n in range(len(word) - 1):
                if tuple(word[n : n + 2]) == pair:
                    word[n : n + 2] = ["".join(pair)]
    return [*pieces, "Ġworlds"], merges


def numbered(pieces):
    return {piece: token for token, piece in enumerate(pieces)}


class Case:
    """`settings` are its tokenizer_config.json, and `files` all the others but tokenizer.json."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self._is_tame = self._chance(0.4)  # or few would fit in GGUF's own keys
        self.settings, self.files, self.model_type, self.inner = {}, {}, "llama", None
        self.scheme = "always"  # of the spaces that its file adds; this is a tokenizer.model's
        kinds = [self._bytes, self._bpe, self._model, self._bytes, self._bpe, self._model]
        kind = [*kinds, self._unigram, self._wordpiece][seed % 8]
        self.n_pieces = len(pieces := kind())
        self._add_tokens(pieces)
        self._add_templates()
        for key in "add_bos_token", "add_eos_token":
            self._maybe(key, True, False)
        self.end_ids = self.rng.sample(range(self.n_pieces), self.rng.choice([0, 1, 2, 6]))
        if self.end_ids:
            ends = self.end_ids if len(self.end_ids) > 1 else self.end_ids[0]
            self.files["generation_config.json"] = {"eos_token_id": ends}

    def save(self, folder):
        if self.inner:
            self.files["tokenizer.json"] = self.inner.to_str()
        for name, value in (self.files | {"tokenizer_config.json": self.settings}).items():
            value = value if isinstance(value, str | bytes) else json.dumps(value)
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(value.encode() if isinstance(value, str) else value)

    def _chance(self, chance):
        return self.rng.random() < chance

    def _maybe(self, key, *values):
        if self._chance(0.5):
            self.settings[key] = self.rng.choice(values)

    def _choose_class(self, *names):
        """Some types of model overrule the class."""
        self.settings["tokenizer_class"] = name = self.rng.choice(names)
        if name.startswith("Llama") and self._chance(0.3):
            self.model_type = "mistral"
        elif name.startswith("Qwen2"):
            self.model_type = self.rng.choice(["qwen2", "qwen3"])
        return name

    def _normalizers(self):
        odd = [N.NFC(), N.NFD(), N.NFKC(), N.NFKD(), N.Lowercase(), N.Strip(), N.Replace("a", "e")]
        return [] if self._is_tame else self.rng.sample(odd, self.rng.choice([0, 0, 1, 2]))

    def _bytes(self):
        pieces, merges = trained_bytes()
        pieces = [*pieces, "<|endoftext|>"]
        name = self._choose_class(*GENERIC, "GPT2Tokenizer", "Qwen2Tokenizer")
        self.specials = {"eos_token": "<|endoftext|>"}
        self._maybe("add_prefix_space", True, False, False)
        if name not in GENERIC and self._chance(0.5):
            self.files["vocab.json"] = numbered(pieces)
            self.files["merges.txt"] = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges)
            return pieces
        is_free = name in GENERIC  # the others' files are as their classes write them
        model = models.BPE(numbered(pieces), merges, ignore_merges=is_free and self._chance(0.2))
        self.inner, adds_space = Tokenizer(model), is_free and self._chance(0.2)
        unsplit = P.ByteLevel(adds_space, use_regex=False)
        rules = [
            [P.ByteLevel(adds_space)],
            [P.Split(Regex(QWEN_WORDS), "isolated"), unsplit],
            [P.Split(Regex(QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated"), unsplit],
            [P.Digits(individual_digits=True), P.ByteLevel(adds_space)],
            [P.Punctuation(), P.ByteLevel(adds_space)],
        ]
        is_qwen = name == "Qwen2Tokenizer"
        self.inner.pre_tokenizer = P.Sequence(self.rng.choice(rules) if is_free else rules[is_qwen])
        self.inner.normalizer = N.Sequence(self._normalizers() if is_free else [N.NFC()] * is_qwen)
        self.inner.decoder = decoders.ByteLevel()
        return pieces

    def _proto(self, kind, is_plain):
        options = True, "identity", ()
        if not is_plain:
            normalization = self.rng.choice(["identity", "identity", "nmt_nfkc"])
            options = self._chance(0.7), normalization, self.rng.choice([(), (), ("<b>", "12")])
        self.specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        self._maybe("legacy", True, False)
        return ModelProto.FromString(trained_sentencepiece(kind, *options))

    def _model(self):
        name = self._choose_class("LlamaTokenizer", "LlamaTokenizer", *GENERIC)
        is_llama = name not in GENERIC and self.model_type == "llama"
        proto = self._proto("bpe" if is_llama else self.rng.choice(["bpe", "unigram"]), is_llama)
        if is_llama:
            self._maybe("add_prefix_space", True, False)
        else:
            proto.normalizer_spec.add_dummy_prefix = self._chance(0.7)
        self.files["tokenizer.model"] = proto.SerializeToString()
        return [entry.piece for entry in proto.pieces]

    def _bpe(self):
        name = self._choose_class(
            "LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer", *GENERIC
        )
        pieces = [entry.piece for entry in self._proto("bpe", is_plain=True).pieces]
        normal, is_free = pieces[259:], name in GENERIC
        cuts = [(piece[:n], piece[n:]) for piece in normal for n in range(1, len(piece))]
        merges = [pair for pair in cuts if {*pair} <= {*normal}]
        if self._chance(0.2):  # as no scores would have them
            merges = self.rng.sample(merges, len(merges) - self.rng.choice([0, 5]))
        options = {"fuse_unk": True, "byte_fallback": not is_free or self._chance(0.8)}
        if name == "GemmaTokenizer":
            pieces[1:3] = "<bos>", "<eos>"
            pieces += "<pad>", "<mask>"
            self.specials |= {"bos_token": "<bos>", "eos_token": "<eos>"}
        self.inner = Tokenizer(models.BPE(numbered(pieces), merges, unk_token="<unk>", **options))
        self._maybe("add_prefix_space", True, False)
        self.scheme = scheme = self.rng.choice(["older", "always", "first", "never"])
        self._space("gemma" if name == "GemmaTokenizer" else scheme, is_free)
        return pieces

    def _space(self, scheme, is_free):
        steps = self._normalizers() if is_free else []
        if scheme in ("older", "gemma"):
            steps += [N.Prepend(MARK)] * (scheme == "older") + [N.Replace(" ", MARK)]
        else:
            splits = is_free and self._chance(0.3)
            self.inner.pre_tokenizer = P.Metaspace(prepend_scheme=scheme, split=splits)
        self.inner.normalizer = N.Sequence(steps)
        steps = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [decoders.Strip(" ", 1, 0)] * (scheme not in ("never", "gemma"))
        self.inner.decoder = decoders.Sequence(steps + strip)

    def _unigram(self):
        self._choose_class(*GENERIC)
        proto = self._proto("unigram", is_plain=False)
        scored = [(entry.piece, entry.score) for entry in proto.pieces]
        self.inner = Tokenizer(models.Unigram(scored, 0, proto.trainer_spec.byte_fallback))
        self._space(self.rng.choice(["always", "first", "never"]), is_free=True)
        return [piece for piece, _ in scored]

    def _wordpiece(self):
        name = self._choose_class("BertTokenizer", *GENERIC)
        letters = sorted({*"".join(WORDS)} - {"🦙"})
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, "the", "hello", "cat"]
        pieces += [f"##{piece}" for piece in (*letters, "re", "na")]
        self.specials = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep")}
        for key in "do_lower_case", "strip_accents", "tokenize_chinese_chars":
            self._maybe(key, True, False)
        if name not in GENERIC and self._chance(0.5):
            self.files["vocab.txt"] = "".join(f"{piece}\n" for piece in pieces)
            return pieces
        self.inner = Tokenizer(models.WordPiece(numbered(pieces), unk_token="[UNK]"))
        self.inner.normalizer = N.BertNormalizer(lowercase=name not in GENERIC or self._chance(0.5))
        self.inner.pre_tokenizer, self.inner.decoder = P.BertPreTokenizer(), decoders.WordPiece()
        self.inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        return pieces

    def _token(self, content, special):
        odds = self.odds_of_flags
        flags = {flag: self._chance(odds) for flag in ("lstrip", "single_word", "normalized")}
        flags["rstrip"] = self._chance(2 * odds + 0.05)
        if content.isspace():  # the library panics where such a token is stripped away
            flags = dict.fromkeys(flags, False)
        return {"content": content, "special": special} | flags

    def _add_tokens(self, pieces):
        rng, self.odds_of_flags = self.rng, 0 if self._is_tame else self.rng.choice([0, 0.3])
        is_older = self._chance(0.2 if self._is_tame else 0.5)
        # The library panics where a token is normalised to nothing, as an older file's may be.
        ordinary = [content for content in ORDINARY if not (is_older and content.isspace())]
        controls = rng.sample(CONTROLS, rng.randint(0, len(CONTROLS)))
        own = [self._token(content, True) for content in dict.fromkeys(self.specials.values())]
        new = [self._token(content, True) for content in controls]
        new += [self._token(content, False) for content in rng.sample(ordinary, rng.randint(0, 4))]
        ids = numbered(dict.fromkeys([*pieces, *(token["content"] for token in new)]))
        named = self.specials | {name: rng.choice(controls) for name in NAMES[1:4:2] if controls}
        named = rng.choice([self.specials, named])
        if self._chance(0.2):
            named["mask_token"] = "<unlisted>"
        if "<image>" in controls and not is_older:
            extra = {"extra_special_tokens": {"image_token": "<image>"}}
            self.settings |= rng.choice([extra, {"boi_token": "<image>"}, {}])
        if self.inner:  # which may lack the last few
            n_in_file = rng.choice([len(new), rng.randint(0, len(new))])
            self.inner.add_tokens([AddedToken(**token) for token in own + new[:n_in_file]])
            if (bos := named.get("bos_token")) and self._chance(0.6):
                marks = {"special_tokens": [(bos, ids[bos])]}
                self.inner.post_processor = processors.TemplateProcessing(f"{bos} $A", **marks)
        if is_older:
            self.files["added_tokens.json"] = {t["content"]: ids[t["content"]] for t in new}
            self.files["special_tokens_map.json"] = named
            self.settings["additional_special_tokens"] = controls
        else:
            self.settings["added_tokens_decoder"] = {ids[t["content"]]: t for t in own + new}
            self.settings |= named

    def _template(self):
        rng = self.rng
        parts = [rng.choice(["", "{{ bos_token }}"]), *rng.sample(EXTRAS, 4), rng.choice(TURNS)]
        return "".join(parts) + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\n"

    def _add_templates(self):
        default, for_tools = self._template(), self._template()
        listed = [{"name": "tool_use", "template": for_tools}]
        match self.rng.randrange(6):
            case 0 | 1:
                self.settings["chat_template"] = default
            case 2:
                self.settings["chat_template"] = [*listed, {"name": "default", "template": default}]
            case 3:
                self.settings["chat_template"] = for_tools
                self.files["chat_template.jinja"] = default.replace("\n", "\r\n")
            case 4:
                self.files["chat_template.jinja"] = default
                self.files["additional_chat_templates/tool_use.jinja"] = for_tools
            case 5:
                self.files["chat_template.json"] = {"chat_template": default}
