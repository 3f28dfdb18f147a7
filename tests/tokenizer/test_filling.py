"""Fill in the middle: the prompt's ids, where the middle ends, and each way to ask for it."""

import json

import pytest
from tokenizers import AddedToken

import simdrt
from simdrt.checks import TooLong
from simdrt.cli.main import main
from simdrt.tokenizer.filling import SPELLINGS, Filler
from tests.tokenizer.folders import (
    MARK,
    N_PIECES,
    byte_level_folder,
    gguf_with,
    load,
    quantized,
    saying,
)

QWEN = SPELLINGS[0].split()
PRE, SUF, MID, PAD, REP, SEP = range(N_PIECES, N_PIECES + 6)
X = 200  # a plain token


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its markers are no control tokens, as Qwen's are not. It writes X, and then padding."""
    added = [AddedToken(marker, normalized=False) for marker in QWEN]
    return saying(byte_level_folder(tmp_path_factory.mktemp("coder"), added), MID, X, PAD, X + 1)


@pytest.fixture(scope="module")
def coder(folder):
    return load(folder)


def spelled(model, *arguments, **more):
    return model.tokenizer.decode(model.prompt_ids(*arguments, **more), special=True)


@pytest.mark.parametrize("line", SPELLINGS)
def test_each_known_spelling_frames_the_prompt(tmp_path, line):
    pre, suf, mid = line.split()[:3]
    model = load(gguf_with(tmp_path / "m.gguf", [m for m in line.split() if m != "-"]))
    expected = f"{suf}b{pre}a" if suf == "[SUFFIX]" else f"{pre}a{suf}b{mid}"
    assert spelled(model, "a", suffix="b") == "<s>" + expected


def test_a_file_s_keys_name_markers_of_any_spelling_and_are_written_again(tmp_path):
    keys = {f"ggml.fim_{role}_token_id": 280 + n for n, role in enumerate(["pre", "suf", "mid"])}
    path = gguf_with(tmp_path / "m.gguf", **keys)
    assert main(["quantize", str(path), str(tmp_path / "again.gguf"), "-q", "f32"]) == 0
    for model in load(path), load(tmp_path / "again.gguf"):
        assert model.prompt_ids("", suffix="") == [1, 280, 281, 282]


def test_code_llama_adds_a_space_to_the_prefix_and_none_to_the_suffix(tmp_path):
    markers = [f"{MARK}<{name}>" for name in ("PRE", "SUF", "MID", "EOT")]
    kinds = [2, 3, 3, *[6] * 256] + [1] * 41  # its files have the markers as plain tokens
    settings = {"ggml.add_space_prefix": True, "ggml.token_type": kinds}
    tokenizer = simdrt.load_tokenizer(gguf_with(tmp_path / "m.gguf", markers, **settings))
    space, a, b = (3 + byte for byte in b" ab")
    assert Filler(tokenizer).prompt("a", "b") == [1, 259, space, a, 260, b, 261]
    assert 262 in Filler(tokenizer).end_ids


@pytest.mark.parametrize("as_gguf", [False, True])
def test_markers_in_any_text_stay_text(folder, coder, as_gguf):
    model, text = load(quantized(folder)) if as_gguf else coder, "".join(QWEN)
    ids = model.prompt_ids(text, suffix=text, files=[(text, text)])
    assert [token for token in ids if token >= PRE] == [REP, SEP, SEP, PRE, SUF, MID]
    assert model.tokenizer.decode(ids).count(text) == 4
    assert model.prompt_ids(QWEN[3], special=True, suffix="")[-4:] == [PRE, PAD, SUF, MID]


def test_other_files_come_first(coder, tmp_path):
    files = [("x.py", "x = 1\n"), ("y.py", "y = 2\n")]
    assert spelled(coder, "a", suffix="b", files=files).endswith(
        "<|repo_name|>project\n<|file_sep|>x.py\nx = 1\n<|file_sep|>y.py\ny = 2\n"
        "<|file_sep|>file\n<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )
    plain = load(gguf_with(tmp_path / "m.gguf", ["<PRE>", "<SUF>", "<MID>"]))
    expected = "<s><PRE>x.py\nx = 1\n\n\na<SUF>b<MID>"
    assert spelled(plain, "a", suffix="b", files=files[:1]) == expected


def test_ids_are_a_prefix_unless_they_are_the_whole_prompt(coder):
    ids = coder.prompt_ids("a", suffix="b")
    assert coder.prompt_ids(coder.tokenizer.encode("a"), suffix="b") == ids
    assert coder.prompt_ids([*ids, X], suffix="b") == [*ids, X]
    with pytest.raises(ValueError, match="have a suffix already"):
        coder.prompt_ids(ids, suffix="c")


def test_only_a_middle_ends_at_a_marker(coder):
    options = {"temperature": 0, "max_tokens": 3}
    done = coder.generate("a", suffix="", **options)
    assert (done.token_ids, done.finish_reason) == ([X], "stop")
    assert [piece.token_id for piece in coder.stream("a", suffix="", **options)] == [X, None]
    assert coder.generate_batch(["a"], suffix="", **options)[0].prompt_ids == done.prompt_ids
    assert coder.generate(done.prompt_ids, **options).token_ids == [X, PAD, X + 1]
    assert coder.generate("a", suffix="", ignore_eos=True, **options).token_ids == [X, PAD, X + 1]
    assert coder.generate("a", suffix="", choices=["yes"]).text == "yes"


def test_refusals(coder, tiny):
    with pytest.raises(ValueError, match="cannot fill in the middle") as caught:
        tiny.generate("a", suffix="")
    assert caught.value.argument == "suffix"
    with pytest.raises(TypeError, match="suffix must be a text"):
        coder.generate("a", suffix=[1])
    with pytest.raises(TooLong, match="characters"):
        coder.prompt_ids("a", suffix="", files=[("x", "x" * 10**6)])


def test_the_commands(folder, coder, tmp_path, capsys):
    middle = coder.generate("a", suffix="b", temperature=0).text
    assert main(["generate", str(folder), "-i", "a", "--suffix", "b", "-t", "0"]) == 0
    assert capsys.readouterr().out == f"a{middle}b\n"
    assert main(["generate", str(folder), "-m", "chat", "--suffix", "b"]) != 0

    lines = [{"prompt": "a", "suffix": "b"}, {"messages": [], "suffix": "b"}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    main(["batch", str(folder), str(source), str(out := tmp_path / "out.jsonl"), "-t", "0"])
    filled, refused = map(json.loads, out.read_text().splitlines())
    assert (filled["text"], refused["error"]) == (middle, "suffix does not go with messages")


def test_a_real_vocabulary(gguf_vocabularies):
    tokenizer = simdrt.load_tokenizer(gguf_vocabularies / "ggml-vocab-starcoder.gguf")
    text = "<fim_prefix>def f(x):\n    <fim_suffix>\n    return y<fim_middle>"
    whole = tokenizer.encode(text, special=True)
    assert Filler(tokenizer).prompt("def f(x):\n    ", "\n    return y") == whole
