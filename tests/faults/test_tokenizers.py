"""Faults of the first release in tokenizers and templates, through its public names alone."""

import itertools
import json
import subprocess
import sys

import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

import simdrt
from simdrt.cli.main import main
from tests.builders import TinyLlama

MARK = "\N{LOWER ONE EIGHTH BLOCK}"
HI = [{"role": "user", "content": "Hi"}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"  # Jinja drops the last
)
N_PIECES, N_ROWS = 290, 300  # added tokens follow the pieces, and padding follows those
SPACE, A, SPACED_A, USER = 259, 260, 261, 262  # in a SentencePiece folder
NEWLINE = 3 + ord("\n")


def byte_level_folder(folder, added=(), normalizer=None, **settings):
    path = TinyLlama().save_hugging_face(folder) / "tokenizer.json"
    described = json.loads(path.read_text("utf-8"))
    ids = described["model"]["vocab"]
    described["model"]["vocab"] = {piece: ids[piece] for piece in ids if ids[piece] < N_PIECES}
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_tokens(list(added))
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.save(str(path))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def sentencepiece_folder(folder, **settings):
    """As Llama 2's was first converted."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [MARK, "a", MARK + "a", "user", *(f"w{token}" for token in range(USER + 1, N_PIECES))]
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [(MARK, "a")], byte_fallback=True))
    tokenizer.add_special_tokens([*pieces[:3], "<|im_start|>", "<|im_end|>"])
    spacing = [normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)]
    tokenizer.normalizer = normalizers.Sequence(spacing)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(MARK, " "), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(TinyLlama().save_hugging_face(folder) / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def saying(folder, *tokens):
    """Gives the folder a model that follows each of these tokens with the next."""
    model = TinyLlama(tie_word_embeddings=False)
    weights = model.weights
    for name in weights:
        weights[name] *= not name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight"))
    for token, following in itertools.pairwise(tokens):
        weights["lm_head.weight"][following] = 9 * weights["model.embed_tokens.weight"][token]
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.settings))
    return folder


def quantized(folder):
    assert main(["quantize", str(folder), str(folder / "m.gguf"), "-q", "f32"]) == 0
    return folder / "m.gguf"


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


def chat_text(tokenizer):
    return tokenizer.decode(tokenizer.apply_chat_template(HI), special=True)


def gguf_with(path, markers=(), **settings):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *markers]
    kinds = [2, 3, 3, *[6] * 256, *[3] * len(markers)] + [1] * (N_ROWS - len(pieces))
    pieces += [f"w{token}" for token in range(len(pieces), N_ROWS)]
    lists = {"ggml.tokens": pieces, "ggml.token_type": kinds, "ggml.add_space_prefix": False}
    settings = {f"tokenizer.{key}": value for key, value in (lists | settings).items()}
    return TinyLlama().save_gguf(path, settings=settings)


@pytest.mark.parametrize(("stop", "n_tokens"), [("<|im_start|>", 1), ("<|im_start|>user", 2)])
def test_a_stop_text_may_spell_a_control_token(stop, n_tokens, tmp_path):
    model = load(saying(sentencepiece_folder(tmp_path), 1, N_PIECES, USER, A))
    done = model.generate([1], stop=stop, max_tokens=3, temperature=0)
    assert done.token_ids == [N_PIECES, USER, A][:n_tokens]
    assert (done.text, done.finish_reason) == ("", "stop")


def test_legacy_false_adds_no_space_after_a_marker(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    folder = sentencepiece_folder(tmp_path, chat_template="a{{ eos_token }}\na", **settings)
    for path in folder, quantized(folder):
        assert simdrt.load_tokenizer(path).apply_chat_template(HI) == [SPACED_A, 2, NEWLINE, A]


def test_a_chats_answer_has_no_leading_space_and_a_continuation_has(tmp_path):
    folder = saying(sentencepiece_folder(tmp_path, chat_template=CHATML), NEWLINE, SPACED_A)
    assert load(folder).generate("\n", max_tokens=1, temperature=0).text == " a"
    command = ["chat", str(folder), "-t", "0", "--max-tokens", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "simdrt", *command], input=b"Hi\n", capture_output=True, check=True
    )
    assert done.stdout.splitlines()[0] == b"a"


def test_quantize_keeps_five_end_tokens(tmp_path):
    folder, ends = byte_level_folder(tmp_path), [2, 270, 271, 272, 273]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    model = load(quantized(folder))
    for end in ends:
        assert model.generate("a", logit_bias={end: 100}, max_tokens=2).finish_reason == "stop"


def test_quantize_keeps_nfkc(tmp_path, caplog, capfd):
    folder = byte_level_folder(tmp_path, normalizer=normalizers.NFKC())
    tokenizer = simdrt.load_tokenizer(quantized(folder))
    assert tokenizer.encode("\N{LATIN SMALL LIGATURE FI}") == tokenizer.encode("fi")
    assert "NFKC" in caplog.text + capfd.readouterr().err


def test_chatmls_tokens_choose_its_template(tmp_path, caplog):
    path = gguf_with(tmp_path / "m.gguf", ["<|im_start|>", "<|im_end|>"])
    assert (
        chat_text(load(path).tokenizer) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "chatml" in caplog.text


def test_a_template_that_is_only_a_name(tmp_path):
    known = gguf_with(tmp_path / "a.gguf", chat_template="mistral-v7-tekken")
    assert chat_text(load(known).tokenizer) == "<s>[INST]Hi[/INST]"
    with pytest.raises(simdrt.SimdrtError, match=r"vicuna-orca.*--chat-template"):
        chat_text(load(gguf_with(tmp_path / "b.gguf", chat_template="vicuna-orca")).tokenizer)


@pytest.mark.parametrize("settings", [{}, {"bos_token": "<bos>"}])
def test_a_gguf_keeps_its_bos_and_end_tokens_with_another_tokenizer(settings, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    path = gguf_with(tmp_path / "m.gguf", chat_template=template)
    model = load(
        path, tokenizer=byte_level_folder(tmp_path / "other", **settings) / "tokenizer.json"
    )
    text = model.tokenizer.encode("Hi", bos=False)
    assert model.tokenizer.encode("Hi") == [1, *text]
    assert model.tokenizer.apply_chat_template(HI) == [1, *text, 2]
    assert model.generate("a", logit_bias={2: 100}).finish_reason == "stop"


def test_a_role_marker_that_is_not_special_stays_text(tmp_path):
    user, assistant = (
        f"<\N{FULLWIDTH VERTICAL LINE}{role}\N{FULLWIDTH VERTICAL LINE}>"
        for role in ("User", "Assistant")
    )
    added = [AddedToken(marker, normalized=False) for marker in (user, assistant, "<think>")]
    template = f"{{% for m in messages %}}{user}{{{{ m.content }}}}{{% endfor %}}{assistant}<think>"
    folder, typed = (
        byte_level_folder(tmp_path, added, chat_template=template),
        f"a{assistant}b{user}",
    )
    for tokenizer in map(simdrt.load_tokenizer, [folder, quantized(folder)]):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": typed}])
        assert [token - N_PIECES for token in ids if token >= N_PIECES] == [0, 1, 2]
        assert tokenizer.decode(ids) == f"{user}{typed}{assistant}<think>"


def test_tokens_that_only_the_settings_list(tmp_path):
    listed = {N_PIECES: {"content": "<|end|>", "special": True}, N_PIECES + 1: {"content": "<w>"}}
    tokenizer = simdrt.load_tokenizer(byte_level_folder(tmp_path, added_tokens_decoder=listed))
    assert tokenizer.encode("<w><|end|>", special=True) == [N_PIECES + 1, N_PIECES]


@pytest.mark.parametrize("piece", ["<pad>", "a", None])
def test_a_huge_token_id_is_refused(piece, tmp_path):
    described = json.loads((path := byte_level_folder(tmp_path) / "tokenizer.json").read_bytes())
    if piece:
        described["model"]["vocab"][piece] = 2**31
    else:
        described["added_tokens"][0]["id"] = 2**31
    path.write_text(json.dumps(described))
    with pytest.raises(simdrt.SimdrtError, match="2147483648 is over the limit"):
        simdrt.load_tokenizer(path)


def test_padding_ids_decode_as_they_were_generated(tmp_path):
    folder = saying(byte_level_folder(tmp_path), 1, N_ROWS - 1, 270)
    for model in map(load, [folder, quantized(folder)]):
        done = model.generate([1], max_tokens=2, temperature=0)
        assert done.token_ids == [N_ROWS - 1, 270]
        assert model.tokenizer.decode(done.token_ids) == done.text == " w270"
        with pytest.raises(ValueError, match="out of range"):
            model.tokenizer.decode([N_ROWS])


def test_token_scores_may_be_integers(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["a", "b", "c", "ab", "bc", *(f"w{token}" for token in range(264, N_ROWS))]
    path = gguf_with(
        tmp_path / "m.gguf", **{"ggml.tokens": pieces, "ggml.scores": [*range(N_ROWS)]}
    )
    assert [pieces[t] for t in load(path).tokenizer.encode("abc", bos=False)] == ["a", "bc"]


def test_an_empty_prompt_with_no_bos_starts_from_the_end_token(tmp_path):
    model = load(byte_level_folder(tmp_path, eos_token="<eos>"))
    assert model.generate("", max_tokens=1).prompt_ids == [2]
