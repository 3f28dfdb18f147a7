"""simdrt info: describe this machine, or a model and how it would run here, before any download."""

import argparse
import dataclasses
import json
import math
from collections import Counter
from typing import Any

import simdrt
from simdrt.cli import flags
from simdrt.cli.models import megabytes
from simdrt.cli.plan import plan_facts, plan_lines
from simdrt.cli.terminal import printable
from simdrt.codegen.targets import Target, choose_target, has_fma, host_targets
from simdrt.errors import NotEnoughMemory, SimdrtError
from simdrt.graph.fusion import fusion_names
from simdrt.model.inventory import task_of
from simdrt.model.loading import LoadOptions
from simdrt.model.preview import Memory, Preview, preview_of, quantized
from simdrt.runtime.cache import cache_folder
from simdrt.runtime.threads import ThreadChoice, machine_threads
from simdrt.system import cpus, memory

SMALLER_FORMATS = "q8_0", "q4_0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add(parser, flags.JSON, {"--plan": "also list the steps of one token"})
    flags.add(parser, {"--check": "run kernels, and compare their bits with known ones"})
    flags.add_loading(parser, has_tokenizer=False)


def run(args: argparse.Namespace) -> None:
    no_fuse = fusion_names(args.no_fuse)
    if no_fuse and not args.plan:
        raise ValueError("--no-fuse changes only what --plan prints")
    if args.check and args.model is not None:
        raise ValueError("--check tests this machine, and takes no model")
    if args.model is None:
        given = args.quantize, args.threads, args.context, args.lora, args.kv_cache
        if args.pure or args.plan or any(each is not None for each in given):
            raise ValueError(
                "-q, --pure, -j, -c, --lora, --kv-cache and --plan describe a model; name one"
            )
        facts = _machine_facts(choose_target(), machine_threads())
        lines = _machine_lines(facts)
        if args.check:
            from simdrt.lab import self_check

            facts["check"] = self_check.check(max(2, facts["n_threads"]))
            lines["check"] = _check_line(facts["check"])
    else:
        spec = (preview := preview_of(LoadOptions.among(vars(args)))).spec
        threads = ThreadChoice(spec.tuning.decode_threads, spec.threads_reason)
        facts = _model_facts(args.model, preview) | _machine_facts(spec.target, threads)
        lines = _model_lines(facts) | _machine_lines(facts)
    table = "\n".join(f"{label:<11}{printable(text)}" for label, text in lines.items())
    if args.plan:
        facts["plan"] = plan_facts(spec, no_fuse)
        table = "\n".join([table, "", *plan_lines(facts["plan"])])
    print(json.dumps(facts) if args.json else table)
    if not all(facts.get("check", {}).values()):
        advice = "" if facts["target"] == "portable" else "; try SIMDRT_TARGET=portable"
        raise SimdrtError(f"the {facts['target']} kernels give wrong results here{advice}")


def _check_line(is_right: dict[str, bool]) -> str:
    if wrong := [name.replace("_", " ") for name in is_right if not is_right[name]]:
        return f"WRONG BITS in: {', '.join(wrong)}"
    return "passed: the known bits" + ("" if has_fma() else " of a CPU with no FMA, which is slow")


def _machine_facts(target: Target, threads: ThreadChoice) -> dict[str, Any]:
    return {
        "cpu": cpus.cpu_name(),
        "target": target.name,
        "targets": [target.name for target in host_targets()],
        "n_threads": threads.count,
        "threads_reason": threads.reason,
        "available_memory_bytes": memory.available_memory(),
        "cache_dir": str(cache_folder()),
        "version": simdrt.__version__,
    }


def _model_facts(name: str, preview: Preview) -> dict[str, Any]:
    spec = preview.spec
    checkpoint, needs = spec.checkpoint, Memory.of(spec)
    others = {format: Memory.of(quantized(spec, format)) for format in SMALLER_FORMATS}
    smaller = {format: each for format, each in others.items() if each.weights < needs.weights}
    return {
        "model": name if preview.download_bytes else str(spec.source.path),
        "problem": preview.tokenizer_problem or _lack_of_memory(needs, smaller),
        "download_bytes": preview.download_bytes,
        "kind": spec.source.kind,
        "architecture": checkpoint.architecture,
        "task": task_of(checkpoint),
        "abilities": preview.abilities,
        "pooling": checkpoint.pooling and checkpoint.pooling.name.lower(),
        "has_draft_head": bool(checkpoint.open_head),
        "config": dataclasses.asdict(checkpoint.config),
        "n_parameters": sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()),
        "formats": dict(Counter(format.name for format in spec.formats.values()).most_common()),
        "n_prefill_threads": spec.tuning.prefill_threads,
        "kv_cache": spec.cache_type.name,
        **_memory_facts(needs),
        "quantized": {format: _memory_facts(each) for format, each in smaller.items()},
    }


def _memory_facts(needs: Memory) -> dict[str, int]:
    return {
        "weight_bytes": needs.weights,
        "kv_cache_bytes": needs.kv_cache,
        "kv_cache_bytes_per_token": needs.kv_cache_per_token,
        "draft_copy_bytes": needs.draft_copy,
        "memory_bytes": needs.most,
    }


def _lack_of_memory(needs: Memory, smaller: dict[str, Memory]) -> str | None:
    available = memory.available_memory()
    fitting = [f"-q {format} fits" for format, each in smaller.items() if each.least <= available]
    try:
        memory.require_memory(needs.least, "it", [*fitting, "use a smaller model"][0])
    except NotEnoughMemory as error:
        return str(error)
    return None


def _machine_lines(facts: dict[str, Any]) -> dict[str, str]:
    for_prompts = facts.get("n_prefill_threads", facts["n_threads"])
    return {
        "cpu": facts["cpu"],
        "target": f"{facts['target']} (this CPU runs {', '.join(facts['targets'])})",
        "threads": f"{facts['n_threads']} ({facts['threads_reason']})"
        + (f"; {for_prompts} for prompts" if for_prompts != facts["n_threads"] else ""),
        "available": f"{megabytes(facts['available_memory_bytes'])} of memory",
        "cache": facts["cache_dir"],
        "version": facts["version"],
    }


def _model_lines(facts: dict[str, Any]) -> dict[str, str]:
    formats = ", ".join(f"{count} in {name}" for name, count in facts["formats"].items())
    encoder = f", an encoder with {facts['pooling']} pooling" if facts["pooling"] else ""
    head = ", with a draft head" if facts["has_draft_head"] else ""
    copy = f" and {megabytes(n)} for drafts" if (n := facts["draft_copy_bytes"]) else ""
    return {
        "model": f"{facts['model']} ({facts['kind']}, {facts['architecture']}{encoder}{head})",
        "runs": _verdict(facts),
        "download": megabytes(n) if (n := facts["download_bytes"]) else "none: it is here",
        "task": facts["task"],
        **(_ability_lines(facts) if facts["task"] == "generate" else {}),
        "shape": _shape(facts["config"]),
        "weights": f"{facts['n_parameters']:,} in {megabytes(facts['weight_bytes'])} "
        f"(matrices: {formats})",
        "KV cache": f"{facts['kv_cache_bytes_per_token'] / 1e3:,.1f} kB a token; "
        f"grows to {megabytes(facts['kv_cache_bytes'])} "
        f"at {facts['config']['context_length']} positions, in {facts['kv_cache']}",
        "memory": f"at most {megabytes(facts['memory_bytes'])}, with the context full{copy}",
    } | {
        f"-q {format}": f"at most {megabytes(each['memory_bytes'])}, "
        f"with {megabytes(each['weight_bytes'])} of weights"
        for format, each in facts["quantized"].items()
    }


def _shape(config: dict[str, Any]) -> str:
    heads = "{n_heads} heads of {head_dim}, {n_kv_heads} KV heads".format(**config)
    sizes = "{n_layers} layers, dim {dim}, hidden {hidden_dim}".format(**config)
    heads = heads if config["n_heads"] else "no attention"
    return f"{sizes}, {heads}, vocabulary {config['vocab_size']}"


def _verdict(facts: dict[str, Any]) -> str:
    if facts["problem"]:
        return f"not as it is: {facts['problem']}"
    if facts["memory_bytes"] - facts["draft_copy_bytes"] > facts["available_memory_bytes"]:
        return "yes, but a full context would not fit in memory; -c sets a limit"
    return "only as its model's --draft" if facts["task"] == "draft" else "yes"


def _ability_lines(facts: dict[str, Any]) -> dict[str, str]:
    without = {
        "chat": "no template of its own",
        "tools": "not in its template, so simdrt describes them in the prompt",
    }
    abilities = facts["abilities"].items()
    lines = {name: "yes" if has_it else without.get(name, "no") for name, has_it in abilities}
    return lines | {"draft head": "yes" if facts["has_draft_head"] else "no"}
