"""Tiny models with tokenizers of each kind, as folders and as GGUF files."""

import itertools
import json

from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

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
BARE_SPACE, A, SPACED_A, USER = 259, 260, 261, 262  # in a SentencePiece folder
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
