import json

import numpy as np
import pytest

from simdrt.cli.main import main
from tests import reference
from tests.builders import TinyLlama, write_tokenizer_bin, write_tokenizer_json

TEXT = "A text of single bytes, long enough for a few windows. " * 25


@pytest.fixture
def run(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT)

    def run(model, *args):
        code = main(
            ["perplexity", str(model), str(tmp_path / "text.txt"), "--json", *map(str, args)]
        )
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    return run


@pytest.mark.parametrize(("flags", "size"), [([], 400), (["--window", 33], 33)])
def test_figures_match_the_reference(flags, size, run, tiny, tiny_path, tmp_path):
    other, ids = TinyLlama(seed=1), tiny.tokenizer.encode(TEXT)
    ours, theirs, targets = [], [], []
    for start in range(0, len(ids) - size + 1, size):
        window = [1, *ids[start + 1 : start + size]]
        ours += [reference.softmax(TinyLlama().logits(window))[size // 2 : -1]]
        theirs += [reference.softmax(other.logits(window))[size // 2 : -1]]
        targets += window[size // 2 + 1 :]
    ours, theirs = np.concatenate(ours), np.concatenate(theirs)
    bits = -np.log2(ours[np.arange(len(targets)), targets]).mean()
    assert run(
        tiny_path, "--reference", other.save_llama2c(tmp_path / "other.bin"), *flags
    ) == pytest.approx(
        {
            "perplexity": 2**bits,
            "bits_per_byte": bits,
            "n_tokens": len(targets),
            "kl": (theirs * np.log(theirs / ours)).sum(1).mean(),
            "top1_agreement": (theirs.argmax(1) == ours.argmax(1)).mean(),
        },
        rel=1e-4,
    )


def test_the_reference_is_never_quantised(run, tiny_path):
    assert run(tiny_path).keys() == {"perplexity", "bits_per_byte", "n_tokens"}
    assert run(tiny_path, "--reference", tiny_path)["kl"] == 0
    assert run(tiny_path, "--reference", tiny_path, "-q", "q4_0")["kl"] > 1e-3


def test_a_padded_vocabulary_is_the_same_one(run, tmp_path):
    source = TinyLlama().save_hugging_face(tmp_path / "source")
    write_tokenizer_json(source / "tokenizer.json", 290)
    main(["quantize", str(source), str(tmp_path / "m.gguf"), "-q", "f32"])
    assert run(tmp_path / "m.gguf", "--reference", source)["kl"] == 0


def test_what_cannot_be_scored_is_refused(run, tiny_path, tmp_path):
    other = TinyLlama().save_llama2c(tmp_path / "other.bin")
    write_tokenizer_bin(tmp_path / "tokenizer.bin", 300, stem="other")
    assert "another vocabulary" in run(tiny_path, "--reference", other)
    assert "window must be from 4 to 400" in run(tiny_path, "--window", 401)
    (tmp_path / "text.txt").write_text("Short.")
    assert "8 tokens, fewer than one window of 400" in run(tiny_path)


def test_the_reference_keeps_its_own_kv_cache(run, tiny_path):
    f32, f16, q8_0 = (
        run(tiny_path, "--reference", tiny_path, "--kv-cache", name)["kl"]
        for name in ("f32", "f16", "q8_0")
    )
    assert 0 == f32 < f16 < q8_0 < 0.005
