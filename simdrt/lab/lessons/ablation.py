"""What each of a model's fusions is worth: the same weights, run with it and without it."""

import statistics
from dataclasses import dataclass
from typing import Any

from simdrt.lab.comparison import NO_DIFFERENCE, Candidate, compare, measurable_ratio, median_ratio
from simdrt.lab.lessons.traffic import bytes_moved
from simdrt.lab.plots import COLOURS, new_figure
from simdrt.lab.tables import Report, Table, figure
from simdrt.lab.work import DECODE, PREFILL
from simdrt.progress import progress_bar
from simdrt.system import cpus
from simdrt.transformer.engine import Engine
from simdrt.transformer.fusion import FUSIONS, fusion_names

SECONDS = {DECODE: 12.0, PREFILL: 8.0}
CHOICES = *FUSIONS, "qkv,gate_up", "all"  # that pair is what llama2.mojo fuses


@dataclass(frozen=True, kw_only=True)
class Variant:
    turned_off: str  # as `no_fuse` takes it
    n_steps: int  # for a decoded token
    bytes_moved: int  # likewise
    decode_tps: float
    prefill_tps: float
    decode_samples: list[float]  # the variants' nth samples were taken together
    prefill_samples: list[float]


@dataclass(frozen=True, repr=False)
class Ablation(Report):
    model: str
    cpu: str
    n_threads: int
    n_prefill_threads: int
    rows: list[Variant]  # the others turn off more than the first

    def _tables(self) -> list[Table]:
        fused = self.rows[0]
        rows = [
            ["turned off", "steps", "MB moved", "decode", "the fusion", "prefill", "the fusion"]
        ]
        for row in self.rows:
            cells = [row.turned_off or "nothing", str(row.n_steps), f"{row.bytes_moved / 1e6:,.3f}"]
            for ours, theirs in _pairs(fused, row):
                cells += [
                    figure(statistics.median(theirs)),
                    "" if row is fused else _verdict(ours, theirs),
                ]
            rows.append(cells)
        unfused = self.rows[-1]
        notes = [
            "Steps and bytes are a decoded token's; rates are medians in tokens/s. "
            "Every row gave the same bits.",
            f"All the fusions together save {unfused.n_steps - fused.n_steps} steps and "
            f"{1 - fused.bytes_moved / unfused.bytes_moved:.1%} of the bytes: "
            "no fusion makes the weights smaller.",
        ]
        return [
            Table(f"{self.model} on {self.cpu}, threads: {self.n_threads}", rows, notes, (0, 4, 6))
        ]

    def plot(self) -> Any:
        plot = new_figure(width=9, height=3.8)
        others, names = self.rows[1:], [row.turned_off for row in self.rows[1:]]
        for index, axes in enumerate(plot.subplots(1, 2, sharex=True, sharey=True)):
            ratios = [median_ratio(*_pairs(self.rows[0], row)[index]) for row in others]
            gains = [100 * (ratio - 1) for ratio, _, _ in ratios]
            errors = [[100 * abs(each[0] - each[end]) for each in ratios] for end in (1, 2)]
            colours = [COLOURS[0] if gain > 0 else COLOURS[5] for gain in gains]
            axes.barh(names, gains, xerr=errors, color=colours)
            axes.axvline(0, color="grey", linewidth=0.8)
            axes.set(title=("Decode", "Prefill")[index], ylim=(len(names) - 0.5, -0.5))
            axes.set_xlabel("tokens/s gained by the fusion, %")
        plot.suptitle(f"{self.model} on {self.cpu}: medians, with 95% intervals")
        return plot


def _pairs(fused: Variant, row: Variant) -> list[tuple[list[float], list[float]]]:
    return [
        (fused.decode_samples, row.decode_samples),
        (fused.prefill_samples, row.prefill_samples),
    ]


def _verdict(fused: list[float], unfused: list[float]) -> str:
    if (ratio := measurable_ratio(fused, unfused)) is None:
        return NO_DIFFERENCE
    _, low, high = median_ratio(fused, unfused)
    return f"{'gains' if ratio > 1 else 'LOSES'} {abs(ratio - 1):.1%} ±{(high - low) / 2:.1%}"


def ablate(name: str, engine: Engine, progress: bool) -> Ablation:
    choices = {frozenset(engine.no_fuse): ",".join(sorted(engine.no_fuse))}
    for choice in CHOICES:
        names = fusion_names(choice).union(engine.no_fuse)
        if engine.n_operations(names) > engine.n_operations(engine.no_fuse):  # else it has none
            choices.setdefault(names, choice)
    if len(choices) == 1:
        raise ValueError("every fusion is off already, so there is none to turn off")
    candidates, rates = [Candidate(engine.retuned(engine.tuning))], {}
    with progress_bar("Timing fusions", len(choices) + 1, shown=progress) as advance:
        for names in list(choices)[1:]:
            variant = engine.retuned(engine.tuning, no_fuse=names)
            candidates.append(Candidate(variant, like=candidates[0]))
            advance(1)
        for phase, seconds in SECONDS.items():
            rates[phase] = compare(candidates, phase, seconds).tolist()
            advance(1)
    rows = []
    for index, (choice, candidate) in enumerate(zip(choices.values(), candidates, strict=True)):
        steps, n_positions = candidate.engine.plans[1].steps, len(candidate.prompt) + 1
        tasks = [task for step in steps for task in (*step.setup, *step.tasks)]
        rows.append(
            Variant(
                turned_off=choice,
                n_steps=len(steps),
                bytes_moved=sum(bytes_moved(task, n_positions) for task in tasks),
                decode_tps=statistics.median(rates[DECODE][index]),
                prefill_tps=statistics.median(rates[PREFILL][index]),
                decode_samples=rates[DECODE][index],
                prefill_samples=rates[PREFILL][index],
            )
        )
    return Ablation(
        name, cpus.cpu_name(), engine.team.n_threads, engine.tuning.prefill_threads, rows
    )
