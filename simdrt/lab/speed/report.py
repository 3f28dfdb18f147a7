"""A benchmark's rows as a table, and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from simdrt.lab.plots import COLOURS, new_figure
from simdrt.lab.speed.rows import Speed
from simdrt.lab.tables import BUSY, BUSY_PLOT, Report, Table, figure, fusions_off
from simdrt.lab.work import DECODE, PREFILL, Phase

PHASES = DECODE, PREFILL


@dataclass(frozen=True, repr=False)
class Bench(Report):
    rows: list[Speed]  # for each model: simdrt's, then its peers'

    def _tables(self) -> list[Table]:
        return [(_encoder_table if group[0].n_texts else _table)(group) for group in self._groups()]

    def plot(self) -> Any:
        return _plot(self._groups())

    def _groups(self) -> list[list[Speed]]:
        starts = [index for index, row in enumerate(self.rows) if row.engine == "simdrt"]
        return [self.rows[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]


def rate(row: Speed, phase: Phase) -> float | None:
    return row.decode_tps if phase == DECODE else row.prefill_tps


def samples(row: Speed, phase: Phase) -> list[float]:
    return row.decode_samples if phase == DECODE else row.prefill_samples


def _table(rows: Sequence[Speed]) -> Table:
    """Of one model. The first row is simdrt's."""
    ours = rows[0]
    work = f"{ours.n_decoded_tokens} tokens decoded and {ours.n_prompt_tokens} read, "
    title = _heading(ours, f"{work}after {ours.depth}")
    ratio = ["simdrt/it"] * (len(rows) > 1 and not ours.is_busy)
    table = [["engine", "decode", "", *ratio, "prefill", "", *ratio]]
    for row in rows:
        cells = [_cells(row, ours, phase)[: 2 + len(ratio)] for phase in PHASES]
        table.append([row.engine + " *" * bool(row.handicaps), *cells[0], *cells[1]])
    notes = _handicaps(rows)
    if ours.decode_gbps and ours.read_gbps and not ours.is_busy:
        notes.append(
            f"simdrt decodes at {ours.decode_gbps:.1f} GB/s, and a plain read of its weights "
            f"reaches {ours.read_gbps:.1f}: {ours.decode_gbps / ours.read_gbps:.0%}"
        )
    for row in rows:
        best = {DECODE: row.decode_settings, PREFILL: row.prefill_settings}
        settings = [f"{phase} with {flags}" for phase, flags in best.items() if flags]
        notes.append("; ".join([f"{row.engine} {row.version}", *settings]))
    return Table(title, table, notes + [BUSY] * ours.is_busy)


def _handicaps(rows: Sequence[Speed]) -> list[str]:
    held_back = (row for row in rows if row.handicaps)
    return [
        f"* NOT A FAIR RACE: {row.engine}'s build has {', and '.join(row.handicaps)}"
        for row in held_back
    ]


def _encoder_table(rows: Sequence[Speed]) -> Table:
    ours = rows[0]
    table = [["engine", "weights", "tokens/s", "", "texts/s", "ms a text", "simdrt/it", "cosine"]]
    for row in rows:
        median, spread, ratio = _cells(row, ours, PREFILL)
        texts = (row.prefill_tps or 0) * row.n_texts / row.n_prompt_tokens
        cosine = "" if row.cosine is None else f"{row.cosine:.6f}"
        figures = median, spread, figure(texts), figure(1e3 / texts), ratio * (not ours.is_busy)
        table.append([row.engine, row.format, *figures, cosine])
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    notes = ["Tokenising and pooling are in the times. Padding does not count as tokens."]
    if ours.cosine is not None:
        notes.append("The cosine is the lowest of any text's vector to simdrt's in f32.")
    for row in rows:
        notes.append("; ".join(filter(None, [f"{row.engine} {row.version}", row.prefill_settings])))
    work = f"{ours.n_texts:,} text{'s' * (ours.n_texts > 1)}, {ours.n_prompt_tokens:,} tokens"
    shown = list(zip(*columns, strict=True))
    return Table(_heading(ours, work), shown, notes + [BUSY] * ours.is_busy, left=(0, 1))


def _heading(ours: Speed, work: str) -> str:
    lines = [
        f"{ours.model}: {ours.format}, {ours.bits_per_weight:.2f} bits a weight"
        + "".join(f", {each}" for each in _choices(ours)),
        f"{ours.cpu}, {ours.target}, {_threads(ours)}" + ", tuned" * ours.is_tuned,
        f"{work}; medians in tokens/s, with the lowest and highest turn",
    ]
    return "\n".join(lines)


def _choices(ours: Speed) -> list[str]:
    """Those that make this no figure of the plain model's."""
    cache = [f"KV cache in {ours.kv_cache}"] if ours.kv_cache else []
    return cache + ["with an adapter"] * ours.has_adapter + fusions_off(ours.no_fuse)


def _threads(row: Speed) -> str:
    for_prompts = f" ({row.n_prefill_threads} for prefill)" * (
        row.n_prefill_threads != row.n_threads
    )
    return f"{row.n_threads} thread{'s' * (row.n_threads > 1)}{for_prompts}"


def _cells(row: Speed, ours: Speed, phase: Phase) -> list[str]:
    median, turns, our_median = rate(row, phase), samples(row, phase), rate(ours, phase)
    if not (median and our_median):
        return ["-", "", ""]
    spread = f"({figure(min(turns))} to {figure(max(turns))})"
    return [figure(median), spread, "" if row is ours else f"{our_median / median:.2f}"]


def _plot(groups: Sequence[Sequence[Speed]]) -> Any:
    """A group is one model's rows. With peers, bars are relative to the group's fastest peer."""
    engines = list(dict.fromkeys(row.engine for group in groups for row in group))
    unfair = dict.fromkeys(line for group in groups for line in _handicaps(group))
    n_lines = len(unfair) + sum(len(group) + 1 for group in groups)
    plot = new_figure(width=11, height=1.6 + 0.22 * n_lines)
    are_encoders = all(group[0].n_texts for group in groups)
    timed = [phase for phase in PHASES if any(rate(group[0], phase) for group in groups)]
    titles = {phase: "Encoding" if are_encoders else phase.capitalize() for phase in timed}
    panels = plot.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, phase in zip(panels, titles, strict=True):
        units = [max((rate(row, phase) or 0 for row in group[1:]), default=0) for group in groups]
        is_relative, top, ticks = all(units), 0, []
        for group, unit in zip(groups, units, strict=True):
            for index, row in enumerate(group):
                if rate(row, phase):
                    colour = COLOURS[engines.index(row.engine)]
                    _bar(axes, top + index, row, phase, unit if is_relative else 1, colour)
            ticks.append(top + (len(group) - 1) / 2)
            top += len(group) + 1
        axes.set_yticks(ticks, [_title(group[0]) for group in groups])
        axes.set(title=titles[phase], ylim=(top - 1, -1), xmargin=0.2)
        axes.set_xlabel("speed over the fastest peer's" if is_relative else "tokens/s")
        if is_relative:
            axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    bars = {bar.get_label(): bar for axes in plot.axes for bar in axes.containers}
    shown = [name for name in engines if name in bars]
    plot.legend([bars[name] for name in shown], shown, loc="outside lower center", ncols=6)
    warning = f"\n{BUSY_PLOT}" * any(group[0].is_busy for group in groups)
    lines = [f"{groups[0][0].cpu}: medians, with the lowest and highest turn{warning}", *unfair]
    plot.suptitle("\n".join(lines))
    return plot


def _bar(axes: Any, place: int, row: Speed, phase: Phase, unit: float, colour: str) -> None:
    median, turns = rate(row, phase) or 0, samples(row, phase)
    errors = [[(median - min(turns)) / unit], [(max(turns) - median) / unit]]
    bar = axes.barh(place, median / unit, xerr=errors, color=colour, label=row.engine)
    label = f"{figure(median)} tok/s" + f" in {row.format}" * bool(row.n_texts)
    axes.bar_label(bar, [label + " *" * bool(row.handicaps)], padding=4, fontsize=8)


def _title(row: Speed) -> str:
    depth = f", after {row.depth:,}" if row.depth else ""
    return "\n".join([row.model, f"{row.format}, {_threads(row)}{depth}", *_choices(row)])
