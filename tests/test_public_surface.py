"""What has been released keeps working. A line goes or changes only with a changelog entry."""

import dataclasses
import inspect
import itertools
import json
import os
import re
from pathlib import Path

import pytest

import simdrt
from simdrt import lab, ops, simd
from simdrt.cli.main import main
from simdrt.cli.parser import build_parser
from simdrt.lab.ablation import Ablation, Variant
from simdrt.lab.benchmark_report import Speed
from simdrt.lab.comparison import Comparison
from simdrt.lab.ladder_report import Ladder, Timing
from simdrt.lab.profiler import KernelTime, Profile
from simdrt.lab.quality import Perplexity
from simdrt.lab.workbench import Recorded
from simdrt.server.wire import api_error
from tests.model.tiny_encoders import save_encoder
from tests.server.helpers import HELLO, serving

REQUIRED = inspect.Parameter.empty
SAMPLING = {
    "max_tokens": None,
    "steps": None,
    **dict.fromkeys(["temperature", "top_p", "top_k", "min_p", "repeat_penalty"]),
    "seed": None,
    "stop": None,
    "ignore_eos": False,
    "logprobs": None,
    "logit_bias": None,
    "speculate": "auto",
    "draft": None,
}
FORM = dict.fromkeys(["json_schema", "regex", "choices", "grammar"])
PENALTIES = dict.fromkeys(["frequency_penalty", "presence_penalty"])
SAMPLING |= FORM | PENALTIES | {"special": False, "suffix": None}
CHAT = FORM | PENALTIES | {"tool_choice": "auto", "parallel_tool_calls": True}
CHAT |= {"max_tokens": 4096, "speculate": "auto"}
CHAT |= dict.fromkeys(
    ["tools", "think", "temperature", "top_p", "top_k", "min_p", "repeat_penalty"]
)
CHAT |= dict.fromkeys(["seed", "stop", "logprobs", "logit_bias", "draft"])
LOADING = {
    "quantize": None,
    "pure": False,
    "threads": None,
    "tokenizer": None,
    "context": None,
    "lora": None,
    "kv_cache": None,
    "no_fuse": None,
    "target": None,
    "progress": True,
}
THREADS, WORK = {"threads": None}, {"prompt_tokens": None, "max_tokens": None, "depth": 0}
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# function -> its positional parameters in order, and its keyword-only ones, with their defaults
FUNCTIONS = {
    simdrt.load: (
        {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        LOADING | {"chat_template": None, "prompt_cache": None},
    ),
    simdrt.load_encoder: ({"model": "sentence-transformers/all-MiniLM-L6-v2"}, LOADING),
    simdrt.Encoder.embed: ({"texts": REQUIRED}, {"prompt_name": None, "dimensions": None}),
    simdrt.Encoder.rerank: ({"query": REQUIRED, "documents": REQUIRED}, {}),
    simdrt.Encoder.classify: ({"texts": REQUIRED}, {}),
    simdrt.Model.chat: ({"messages": REQUIRED}, CHAT),
    simdrt.Model.stream_chat: ({"messages": REQUIRED}, CHAT),
    simdrt.load_tokenizer: ({"path": REQUIRED}, {"progress": True}),
    simdrt.Model.generate: ({"prompt": ""}, SAMPLING),
    simdrt.Model.stream: ({"prompt": ""}, SAMPLING),
    simdrt.Model.generate_batch: ({"prompts": REQUIRED}, SAMPLING),
    simdrt.Model.score: ({"prefix": REQUIRED, "continuations": REQUIRED}, {}),
    simdrt.Model.logits: ({"prompt": REQUIRED}, {}),
    simdrt.Model.session: ({}, {}),
    simdrt.Session.feed: ({"token_ids": REQUIRED}, {}),
    simdrt.Session.truncate: ({"n_tokens": REQUIRED}, {}),
    simdrt.Tokenizer.encode: ({"text": REQUIRED}, {"bos": None, "special": False}),
    simdrt.Tokenizer.apply_chat_template: (
        {"messages": REQUIRED},
        {"add_generation_prompt": True, "template_vars": None},
    ),
    simdrt.Tokenizer.decode: ({"token_ids": REQUIRED}, {"special": False}),
    ops.pack: ({"weights": REQUIRED, "format": "f32"}, THREADS),
    ops.Packed.unpack: ({}, {}),
    ops.fused_matvec: ({"x": REQUIRED, "matrices": REQUIRED}, THREADS),
    ops.linear: ({"x": REQUIRED, "weights": REQUIRED}, THREADS | {"bias": None}),
    ops.scatter_nd: (
        dict.fromkeys(["data", "indices", "updates"], REQUIRED),
        THREADS | {"mode": "update"},
    ),
    lab.bench: (
        {"models": DEFAULT_MODEL},
        LOADING | WORK | {"generate_tokens": None, "repeats": 5, "vs": ()},
    ),
    lab.fusion: ({"model": None}, LOADING | {"rows": None, "cols": None}),
    lab.profile: ({"model": DEFAULT_MODEL}, LOADING | WORK),
    lab.perplexity: (
        {"model": REQUIRED, "text": REQUIRED},
        LOADING | {"reference": None, "window": None},
    ),
}
SIMD_FUNCTIONS = {
    "load": "array index",
    "store": "array index x",
    "select": "mask x y",
    "fma": "x y z",
    "minimum": "x y",
    "maximum": "x y",
    "sqrt": "x",
    "exp": "x",
    "to_float": "x",
    "reduce_add": "x",
    "reduce_max": "x",
    "vectorize": "size",
    "unroll": "body count args",
    "parallelize": "body count args",
    "prefetch": "array index",
    "byte_dot": "x y z",
    "round_to_int": "x",
}
FUNCTIONS |= {
    getattr(simd, name): (dict.fromkeys(parameters.split(), REQUIRED), {})
    for name, parameters in SIMD_FUNCTIONS.items()
}
FUNCTIONS |= {
    simd.splat: ({"number": REQUIRED, "like": None}, {}),
    simd.lane_ids: ({"n": 1}, {}),
    simd.load: ({"array": REQUIRED, "index": REQUIRED, "fill": 0}, {}),
    lab.compare: ({"sides": REQUIRED}, {"seconds": 1.0}),
    lab.hot_loop: ({"function": REQUIRED, "kernel": ""}, {}),
    lab.assembly: ({"function": REQUIRED, "kernel": ""}, {}),
    lab.roofline: ({"subject": REQUIRED}, dict.fromkeys(["flops", "bytes", "products", "threads"])),
    lab.steps: ({"model": REQUIRED, "prompt": "Once upon a time"}, {}),
    lab.replace: (
        dict.fromkeys(["model", "steps", "function"], REQUIRED),
        {"pack": None, "tolerance": 0.05},
    ),
}

FIELDS = {
    simdrt.Completion: "text token_ids prompt_ids finish_reason seed logprobs "
    "prefill_tps decode_tps n_drafted n_accepted n_forced",
    simdrt.Reply: "text token_ids prompt_ids finish_reason seed logprobs prefill_tps decode_tps "
    "n_drafted n_accepted n_forced reasoning tool_calls message",
    simdrt.ToolCall: "id name arguments",
    simdrt.Piece: "text token_id logprob finish_reason reasoning tool_calls message",
    simdrt.TokenLogprob: "token_id logprob top",
    simdrt.Score: "logprob token_logprobs token_ids",
    simdrt.Config: "dim hidden_dim n_layers n_heads n_kv_heads head_dim vocab_size "
    "context_length norm_epsilon rope_theta sliding_window",
    Speed: "engine version model format bits_per_weight cpu target n_threads n_prefill_threads "
    "is_tuned depth n_prompt_tokens n_decoded_tokens prefill_tps decode_tps prefill_samples "
    "decode_samples prefill_settings decode_settings decode_gbps read_gbps kv_cache is_busy "
    "n_generated_tokens generate_tps generate_samples generate_settings not_generated read_samples",
    Ladder: "cpu target n_threads cache_bytes rows is_busy",
    Timing: "layer format n_rows n_columns n_matrices n_bytes variant median_us samples_us",
    Ablation: "model cpu n_threads rows step_us read_gbps is_busy",
    Variant: "turned_off n_steps bytes_moved decode_tps prefill_tps decode_samples prefill_samples",
    Profile: "model cpu n_threads n_tokens wall_seconds rows is_busy",
    KernelTime: "phase step kernel seconds samples share gbps waiting_seconds",
    Comparison: "cpu median_us samples_us is_busy",
    Recorded: "name inputs outputs",
    Perplexity: "perplexity bits_per_byte n_tokens kl top1_agreement window_perplexities",
}

COMMAND_LINES = [
    "generate m -i a -n 1 -t 0 -p 1 -s 1 -q f32 -j 1 -z t -c 1 -m generate",
    "generate m --prompt a --steps 1 --temperature 0 --top-p 1 --seed 1 --mode generate",
    "generate --quantize f16 --threads 1 --tokenizer t --context 1 --pure --json",
    "generate -f p --max-tokens 1 --top-k 1 --min-p 0 --repeat-penalty 1 --ignore-eos -q bf16",
    "generate --prompt-file p --stop a --stop b --no-fuse all -q q8_0",
    "info m --json -q q4_0 --pure -j 1 -c 1",
    "info",
    "generate -m chat -y s -q q4_k",
    "chat m --system s -y s -i a --prompt a -t 0 -s 1 --max-tokens 1 --stop a -q q4_0 -j 1 -c 9",
    "quantize m o -q q4_k --quantize q8_0 --pure --calibrate t -z t --tokenizer t -j 1 --threads 1",
    "quantize m --calibrate",
    "perplexity m t --reference m --window 8 --json -q q4_0 --pure -j 1 -z t -c 9 --no-fuse all",
    "bench a b --prompt-tokens 1 --max-tokens 1 --depth 1 --repeats 1 --json --plot f.png",
    "bench --vs numpy llama.cpp=p --vs llama2.c -q q4_0 --pure -j 1 -z t -c 9 --no-fuse all",
    "tune m -q q4_0 --quantize f32 --pure -z t --reset --json",
    "fusion m --rows 1 --cols 1 --json --plot f.png -q f32 --pure -j 1 -z t -c 9 --no-fuse all",
    "profile m --prompt-tokens 1 --max-tokens 1 --depth 1 --json --plot f.png --trace t --asm k",
    "profile -q f32 --pure -j 1 -z t -c 9 --no-fuse all",
    "generate --speculate auto --speculate off --draft d",
    "chat --speculate off --draft d",
    "batch m i o --cluster a -s 1 -t 0 --max-tokens 1 --speculate off --draft d -q q4_0 -j 1 -z t",
    "serve m --host h --port 1 --api-key k --speculate off --draft d -q q4_0 --pure -j 1 -z t -c 9",
    "info m --plan --no-fuse all --lora a",
    *(f"{command} --lora a" for command in ("generate", "chat", "serve", "bench", "profile")),
    *(f"{command} --lora a" for command in ("batch m i o", "quantize m o", "perplexity m t")),
    *(f"{command} --kv-cache q8_0" for command in ("generate", "chat", "serve", "batch m i o")),
    *(f"{command} --kv-cache f16" for command in ("bench", "profile", "fusion", "perplexity m t")),
    "info m --kv-cache f32",
    "ask m -i a --prompt a -f p -y s --system s --json -t 0 -s 1 --max-tokens 1 --stop a -q q4_0",
    *(
        f"{command} {flags} --frequency-penalty 1 --presence-penalty 1 --chat-template t --no-think"
        for command in ("generate", "ask", "chat", "batch m i o")
        for flags in (
            "--json-schema {}",
            "--regex r",
            "--choice a --choice b",
            "--grammar Makefile",
        )
    ),
    *(f"{command} --special" for command in ("generate", "batch m i o", "serve")),
    "generate -i a --suffix b",
    *(f"{command} --prompt-cache d" for command in ("ask", "chat")),
    "fusion --rows 1,2 --cols 3,4",
    "serve --cors * --allow-host h --no-think --chat-template t",
    "embed m -i a b --input c --out o.npy --prompt-name query --dimensions 1 --json",
    "embed m -f t --file t --rerank q -q q8_0 --pure -j 1 -z t -c 9 --no-fuse all",
    "embed m --lora a --kv-cache f16",
    "serve --embedder e --reranker r",
    "info --check --json",
    "models --json",
    *(f"completion {shell}" for shell in ("bash", "zsh", "fish", "powershell")),
]

ROUTES = [
    "GET /health",
    "GET /v1/models",
    "GET /v1/models/{id:path}",
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "POST /v1/responses",
    "POST /v1/embeddings",
    "POST /v1/rerank",
    "POST /rerank",
    "POST /tokenize",
    "POST /detokenize",
    "GET /metrics",
]

REQUEST_FIELDS = [
    {"n_predict": 1},
    {"repetition_penalty": 1.1},
    {"cache_prompt": True},
    {"id_slot": 0},
]

JSON_KEYS = {
    "generate": "text token_ids prompt_ids finish_reason seed n_threads target "
    "prefill_tps decode_tps n_drafted n_accepted n_forced",
    "ask": "text token_ids prompt_ids finish_reason seed n_threads target prefill_tps decode_tps "
    "n_drafted n_accepted n_forced reasoning message",
    "info": "model kind config n_parameters formats weight_bytes kv_cache_bytes memory_bytes "
    "cpu target targets n_threads threads_reason available_memory_bytes cache_dir version "
    "n_prefill_threads architecture kv_cache",
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_signatures(function):
    positional, keywords = FUNCTIONS[function]
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    in_order = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    assert [(p.name, p.default) for p in in_order] == [*positional.items()]
    assert {p.name: p.default for p in parameters}.items() >= keywords.items()


@pytest.mark.parametrize(
    "function", [each for each, (_, names) in FUNCTIONS.items() if {"lora", "seed"} & {*names}]
)
def test_an_unknown_keyword_is_refused_in_the_functions_name(function):
    with pytest.raises(TypeError, match=rf"^{function.__qualname__}\(\) .* 'zebra'$"):
        function(zebra=1)


@pytest.mark.parametrize("result", FIELDS)
def test_fields(result):
    assert {field.name for field in dataclasses.fields(result)} >= set(FIELDS[result].split())


def test_attributes(tiny):
    assert {"config", "tokenizer", "n_threads", "target"} <= set(dir(tiny))
    assert (tiny.tokenizer.vocab_size, tiny.tokenizer.bos_id, tiny.session().token_ids) == (
        300,
        1,
        [],
    )
    assert simd.WIDTH == 16 and {"shape", "format", "nbytes"} <= set(dir(ops.Packed))
    assert issubclass(simdrt.SimdrtError, Exception) and isinstance(simdrt.__version__, str)


def test_an_encoders_attributes_and_json_keys(tmp_path, capsys):
    encoder = simdrt.load_encoder(save_encoder(tmp_path), progress=False)
    assert {"dim", "context_length", "tokenizer", "n_truncated", "labels"} <= set(dir(encoder))
    assert main(["embed", str(tmp_path), "-i", "a", "--json"]) == 0
    keys = "embeddings n_texts n_tokens n_truncated context_length seconds"
    assert json.loads(capsys.readouterr().out).keys() >= set(keys.split())


def test_the_keys_of_models_and_the_help_command(capsys):
    assert main(["models", "--json"]) == 0
    keys = "default downloaded catalogue families"
    assert json.loads(capsys.readouterr().out).keys() >= set(keys.split())
    with pytest.raises(SystemExit, match="0"):
        main(["help", "generate"])
    assert "--prompt-file" in capsys.readouterr().out


def test_editors_are_told_of_every_public_name():
    stub = Path(simdrt.__file__).with_suffix(".pyi").read_text()
    assert {*re.findall(r" as (\w+)", stub)} == {*simdrt.__all__}


def test_subpackages_need_no_import_of_their_own(python):
    assert python("-c", "import simdrt; simdrt.ops.pack, simdrt.lab.bench").returncode == 0


def test_routes(tiny):
    with serving(tiny) as served:
        routes = served.uvicorn.config.app.app.routes
    assert {f"{verb} {route.path}" for route in routes for verb in route.methods} >= set(ROUTES)


def test_request_fields(tiny):
    requests = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": HELLO}}
    with serving(tiny) as served:
        for (path, request), field in itertools.product(requests.items(), REQUEST_FIELDS):
            assert served.ask(path, request | field).status == 200, (path, field)


def test_the_status_and_code_for_a_lack_of_memory():
    error = api_error(MemoryError())
    assert (error.status, error.body()["error"]["code"]) == (503, "not_enough_memory")


def test_the_variable_for_the_servers_key(monkeypatch, capsys):
    monkeypatch.setenv("SIMDRT_API_KEY", "")  # refused, which shows that it is read
    assert main(["serve", "./missing.bin", "--port=0"]) == 2
    assert "SIMDRT_API_KEY" in capsys.readouterr().err


def test_fusion_names(tiny_path):
    assert simdrt.load(tiny_path, no_fuse="qkv,gate_up,swiglu,residual,norm,rope", progress=False)
    assert simdrt.load(tiny_path, no_fuse="shared_input,epilogue", progress=False)


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_flags(line):
    assert build_parser().parse_args(line.split()).run


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_keys(command, tiny_path, capsys):
    message = ["-i", "a", "-f", os.devnull] * (command == "ask")
    assert main([command, str(tiny_path), "--json", *message]) == 0
    assert json.loads(capsys.readouterr().out).keys() >= set(JSON_KEYS[command].split())
