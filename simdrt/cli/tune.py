"""simdrt tune: find this CPU's best tile shapes, prefetch distance and thread counts."""

import argparse
import dataclasses
import json

from simdrt.cli import flags
from simdrt.cli.terminal import printable
from simdrt.model import tuning_file
from simdrt.model.loading import LoadOptions, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_default_model(parser)
    flags.add_format(parser)
    reset = {"--reset": "forget this model's tuning instead"}
    flags.add(parser, flags.TOKENIZER, reset, flags.JSON)


def run(args: argparse.Namespace) -> None:
    from simdrt.lab.tuner import tune

    spec = resolve(LoadOptions.among(vars(args)), use_tuning=False)
    workload, path = spec.workload, tuning_file.tuning_path()
    facts = {"file": str(path), "workload": workload._asdict()}
    if args.reset:
        if was_there := workload in tuning_file.read_entries():
            tuning_file.store(workload, None)
        outcome = f"removed from {path}" if was_there else "this model has no tuning here"
        print(json.dumps(facts) if args.json else printable(outcome))
        return
    tuned = tune(spec)
    if args.json:
        print(json.dumps(facts | dataclasses.asdict(tuned)))
        return
    for phase, gain in tuned.gains.items():
        before, after = gain.before, gain.after
        change = f"{before:,.1f} -> {after:,.1f} tok/s, {after / before - 1:+.1%}"
        print(f"{phase:<17}{change if after > before else 'the defaults are best'}")
    for name, value in dataclasses.asdict(tuned.best).items():
        if value != getattr(tuned.default, name):
            print(f"{name:<17}{value}")
    if tuned.best != tuned.default:
        is_large = workload.megabytes == tuning_file.LARGE_MEGABYTES
        top = "MB or more" if is_large else f"to {workload.megabytes} MB"
        sizes = f"{workload.megabytes // 2} {top}"
        print(printable(f"stored in {path}, for {workload.format} models of {sizes}"))
