"""A family from outside the package has all that a built-in one has."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import simdrt
from simdrt import SimdrtError, families, graph, registry, simd
from simdrt.families import ConfigJson, Family
from simdrt.families.llama import forward
from tests.families.configs import BASE, CONFIGS, in_whole_blocks
from tests.families.random_models import random_tokens, random_weights, save_model

pytestmark = pytest.mark.usefixtures("no_plugins")

FOLDER = Path(families.__file__).parent
FILES = sorted(path for path in FOLDER.glob("*.py") if path.stem != "__init__")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_built_in_family_imports_only_public_names(path):
    public = {
        "simdrt": [*simdrt.__all__, "families", "simd"],
        "simdrt.simd": simd.__all__,
        "simdrt.graph": graph.__all__,
        "simdrt.families": [*families.__all__, *(file.stem for file in FILES)],
    }
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(name.name.startswith("simdrt") for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("simdrt"):
            assert {name.name for name in node.names} <= {*public[node.module]}


def test_a_renamed_copy_of_granite_gives_its_bits(tmp_path, caplog):
    source = (FOLDER / "granite.py").read_text("utf-8").replace('"granite"', '"basalt"')
    (tmp_path / "basalt.py").write_text(f"{source}import simdrt\nsimdrt.register(*FAMILIES)\n")
    registry.load_file(tmp_path / "basalt.py")
    config = in_whole_blocks(CONFIGS["granite"])
    ours, theirs = (
        simdrt.load(save_model(tmp_path / name, config | {"model_type": name}), quantize="q4_0")
        for name in ("granite", "basalt")
    )
    assert theirs.engine.checkpoint.architecture == "basalt" and not caplog.text
    assert np.array_equal(ours.logits(random_tokens(70)), theirs.logits(random_tokens(70)))
    for size, plan in ours.engine.plans.items():  # and so its speed
        copy = theirs.engine.plans[size]
        assert [[task.kernel for task in step.tasks] for step in plan.steps] == [
            [task.kernel for task in step.tasks] for step in copy.steps
        ]


def raises(_):
    raise KeyError("oops")


def narrow(g):
    return g.gather(g.embed(), np.arange(7))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"forward": raises}, r"test_plugins.py, line \d+\): KeyError: 'oops'"),
        ({"settings": raises}, r"test_plugins.py, line \d+\): KeyError: 'oops'"),
        ({"settings": lambda config: None}, "TypeError"),
        ({"forward": lambda g: forward(g) and None}, "must end with the logits"),
        ({"forward": lambda g: g.embed()}, "must end with the logits"),
        ({"forward": lambda g: None}, "must end with the logits"),
        ({"forward": lambda g: g.classify(narrow(g))}, "must be 40 wide, and `embedding` is 7"),
        ({"forward": lambda g: g.add(x := narrow(g), g.gather(x, [0]))}, "must be 1 wide"),
        ({"forward": lambda g: g.gather(g.embed(), np.arange(41))}, "IndexError"),
        ({"forward": lambda g: g.combine(np.tanh, g.embed())}, "expected an Epilogue"),
        ({"forward": lambda g: g.apply(np.tanh, g.embed())}, "expected an Operation"),
        ({"forward": lambda g: g.combine(graph.Epilogue.GLU, g.embed())}, "glu takes two values"),
        ({"forward": lambda g: g.vector("absent.weight", 3)}, "absent"),
    ],
)
def test_a_faulty_family_is_named(fields, message, tmp_path):
    weights = random_weights(BASE | {"model_type": "llama", "tie_word_embeddings": True})
    config = BASE | {"model_type": "mine", "tie_word_embeddings": True}
    weights.pop("lm_head.weight", None)
    family = Family("mine", ("mine",), forward, settings=ConfigJson.rope_settings)
    simdrt.register(family._replace(**fields))
    with pytest.raises(SimdrtError, match="the family mine") as caught:
        simdrt.load(save_model(tmp_path, config, weights))
    assert re.search(message, str(caught.value))
