"""Each plot, as a function that draws on matplotlib axes."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dpaudit.evaluation.decisions import Curves
from dpaudit.evaluation.slices import Slice, large_enough, worst_slice
from dpaudit.files import printable
from dpaudit.studies.cause import SliceCause
from dpaudit.tasks.metric import SHARE, Metric, Unit

if TYPE_CHECKING:  # These load torch.
    from dpaudit.audits.attack import Robustness
    from dpaudit.audits.fnr import Signal
    from dpaudit.studies.compare_pretrain import AtShift

# Names as a plot shows them: short, drawable, and still distinct.


_WIDTH = 28


def labels(names: Sequence[str]) -> list[str]:
    """One for each name."""
    names = [printable(name) for name in names]
    is_foreign = any(not set(map(ord, name)) <= _drawable() for name in names)
    if is_foreign and not _keeps_text():
        names = [
            "".join(each if ord(each) in _drawable() else f"\\u{ord(each):04x}" for each in name) for name in names
        ]
    shared = len(os.path.commonprefix(names)) if len(set(names)) > 1 else 0  # noqa: RUF071 (names, not paths)
    ways: list[Callable[[str], str]] = [
        _cut_end,
        _cut_middle,
        lambda name: _cut_middle("…" + name[max(0, shared - 4) :]),
    ]
    tried = [[way(name) if len(name) > _WIDTH else name for name in names] for way in ways]
    short = max(tried, key=lambda each: len(set(each)))
    # Without a font for them, the reader's browser would draw all foreign names as the same boxes.
    if (is_foreign and len(names) > 1) or max(Counter(short).values(), default=1) > max(
        Counter(names).values(), default=1
    ):
        return [f"{position}. {name}" for position, name in enumerate(short, 1)]
    # matplotlib leaves a name that begins with an underscore out of a legend.
    return [f" {name}" if name.startswith("_") else name for name in short]


def _cut_end(name: str) -> str:
    return name[: _WIDTH - 1] + "…"


def _cut_middle(name: str) -> str:
    return name if len(name) <= _WIDTH else f"{name[: _WIDTH // 2 - 1]}…{name[-_WIDTH // 2 :]}"


def _keeps_text() -> bool:
    """An SVG file holds its names as text, which the reader's own fonts draw."""
    import matplotlib

    return matplotlib.rcParams["svg.fonttype"] == "none"


@functools.cache
def _drawable() -> set[int]:
    from matplotlib import font_manager

    return set(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


BLUE, RED, GREY = "#1f5fa8", "#c2410c", "#6b7280"


def name_rows(axes: Any, names: Sequence[str]) -> None:
    """Label a plot that has a row for each name, from the top down."""
    axes.set_yticks(range(len(names)), labels(names))
    axes.set(ylim=(len(names) - 0.5, -0.5))


def error_bars(values: Sequence[Any], intervals: Sequence[Any], unit: Unit = SHARE) -> tuple[np.ndarray, np.ndarray]:
    """Values as a plot shows them, with the lengths of their bars below and above."""
    middle = unit.scale * np.array(values, float)
    ends = np.array([ci or (value, value) for value, ci in zip(values, intervals, strict=True)], float)
    return middle, np.abs(unit.scale * ends.T - middle)


def _headline_bars(slices: Sequence[Slice]) -> tuple[np.ndarray, np.ndarray]:
    rows = [each.estimate() for each in slices]
    return error_bars([row.value for row in rows], [row.ci for row in rows], rows[0].metric.unit)


def _baselines(slices: Sequence[Slice]) -> np.ndarray:
    return slices[0].headline.unit.scale * np.array([each.estimate().baseline for each in slices], float)


def _cost_axis(unit: Unit) -> str:
    if unit.is_share:
        return "Cost of privacy (points)"
    return f"Cost of privacy (rise in {'loss' if unit.is_fraction else 'RMSE'})"


def headline_bars(slices: Sequence[Slice], axes: Any) -> None:
    """Each slice's headline metric with its interval, beside the baseline's."""
    rows = np.arange(len(slices))
    values, bars = _headline_bars(slices)
    axes.errorbar(values, rows, xerr=bars, fmt="o", color=BLUE, capsize=2, label="model")
    if np.isfinite(baseline := _baselines(slices)).any():
        axes.plot(baseline, rows, "D", color=GREY, fillstyle="none", label="baseline")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    name_rows(axes, [each.name for each in slices])
    axes.set(xlabel=slices[0].headline.axis)


def predicted_against_observed(slices: Sequence[Slice], axes: Any) -> None:
    """The mean amount in each bin of the predictions. A dot's area follows its rows."""
    ends = [end for each in slices for at in each.reliability or () for end in (at.predicted, at.observed)]
    _calibration_curves(slices, (min(ends), max(ends)), 1, axes)
    axes.set(xlabel="Predicted", ylabel="Observed")


def cause_bars(slices: Sequence[SliceCause], unit: Unit, axes: Any) -> None:
    """The two parts of each slice's cost, with their intervals."""
    rows = np.arange(len(slices))
    for offset, name, color in ((-0.18, "clipping", BLUE), (0.18, "noise", RED)):
        part = f"due_to_{name}"
        values, bars = error_bars(
            [getattr(each, part) for each in slices], [getattr(each, f"{part}_ci") for each in slices], unit
        )
        axes.barh(rows + offset, values, 0.36, xerr=bars, color=color, ecolor=GREY, label=name)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    name_rows(axes, [each.name for each in slices])
    axes.set(xlabel=_cost_axis(unit))


def before_and_after(pairs: Sequence[tuple[Slice, Slice]], axes: Any) -> None:
    """Each slice's headline metric under two models."""
    rows = np.arange(len(pairs))
    for side, (name, style, color) in enumerate((("before", "D", GREY), ("after", "o", BLUE))):
        values, bars = _headline_bars([pair[side] for pair in pairs])
        axes.errorbar(values, rows + 0.3 * side - 0.15, xerr=bars, fmt=style, color=color, capsize=2, label=name)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    name_rows(axes, [before.name for before, _ in pairs])
    axes.set(xlabel=pairs[0][0].headline.axis)


def reliability_curves(slices: Sequence[Slice], axes: Any) -> None:
    """How often the event came about, against its predicted probability. A dot's area follows its rows."""
    _calibration_curves(slices, (0, 100), 100, axes)
    axes.set(xlabel="Predicted probability (%)", ylabel="Came about (%)")


def _calibration_curves(slices: Sequence[Slice], diagonal: tuple[float, float], scale: float, axes: Any) -> None:
    axes.plot(diagonal, diagonal, color=GREY, linewidth=0.8)
    lines = []
    for each in slices:
        n, predicted, observed = np.array([[at.n, at.predicted, at.observed] for at in each.reliability or ()]).T
        (line,) = axes.plot(scale * predicted, scale * observed, linewidth=1)
        axes.scatter(scale * predicted, scale * observed, s=6 + 120 * n / each.n, color=line.get_color())
        lines.append(line)
    axes.legend(lines, labels([each.name or "overall" for each in slices]), loc="upper left")


def threshold_curves(groups: Sequence[Curves], threshold: float | None, axes: Any) -> None:
    """A small plot for each rate, in the place of `axes`, with a line at the threshold in use."""
    figure = axes.figure
    axes.remove()
    cells = figure.subplots(2, 2, sharex=True)
    for cell, rate in zip(cells.flat, groups[0].rates, strict=True):
        lines = [cell.plot(each.thresholds, 100 * each.rates[rate], linewidth=1.2)[0] for each in groups]
        cell.set_title(f"{rate} (%)", fontsize=9)
        cell.tick_params(labelsize=8)
        if threshold is not None:
            cell.axvline(threshold, color=GREY, linestyle="--", linewidth=0.8)
    cells[0, 0].legend(lines, labels([each.name for each in groups]), fontsize=7)
    for cell in cells[1]:
        cell.set_xlabel("Threshold on the probability", fontsize=9)


def ratio_bars(signals: Sequence[Signal], axes: Any) -> None:
    """Each slice's effective ratio, with the first marked as the weakest."""
    rows = np.arange(len(signals))
    axes.barh(rows, [each.effective_fnr for each in signals], color=[RED] + [BLUE] * (len(rows) - 1))
    name_rows(axes, [each.name for each in signals])
    axes.set(xlabel="Effective feature-to-noise ratio")


def cost_against_ratio(pairs: Sequence[tuple[float, Slice]], axes: Any) -> None:
    """Each slice's cost of privacy against its effective ratio, naming those that pay most."""
    values, bars = error_bars([each.privacy_cost for _, each in pairs], [each.privacy_cost_ci for _, each in pairs])
    axes.errorbar([ratio for ratio, _ in pairs], values, yerr=bars, fmt="o", color=BLUE, ecolor="#a9bfdc", capsize=2)
    named = sorted(pairs, key=lambda pair: -(pair[1].privacy_cost or 0))[:3]
    for index, ((ratio, each), label) in enumerate(zip(named, labels([each.name for _, each in named]), strict=True)):
        if (each.privacy_cost or 0) > 0:
            place = (ratio, 100 * (each.privacy_cost or 0))
            axes.annotate(label, place, xytext=(6, 5 - 6 * index), textcoords="offset points", fontsize=8)
    axes.axhline(0, color=GREY, linewidth=0.8)
    log_axis(axes.xaxis)
    axes.set(xlabel="Effective feature-to-noise ratio", ylabel="Cost of privacy (points)")


def log_axis(axis: Any) -> None:
    """Plain labels, since matplotlib's own need the maths parser, which is off to keep users' text as text."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if high < 30 * low and f"{x:e}"[0] in "235" else "")


def robustness_curves(result: Robustness, axes: Any) -> None:
    """The headline metric against the radius, for the model, its baseline and its worst slice."""
    metric = result.clean.headline
    radii = [0.0, *(at.radius for at in result.results)]
    overall = [result.clean, *(at.overall for at in result.results)]
    values, bars = _headline_bars(overall)
    axes.errorbar(radii, values, yerr=bars, fmt="o-", color=BLUE, capsize=2, label="model")
    if np.isfinite(baseline := _baselines(overall)).any():
        axes.plot(radii, baseline, "D--", color=GREY, label="baseline")
    if (worst := worst_slice(large_enough(result.results[-1].measured_slices))).key():
        at_each_radius = [each for at in result.results for each in at.measured_slices if each.key() == worst.key()]
        curve = _headline_bars(at_each_radius)[0]
        axes.plot(radii[1:], curve, "s-", color=RED, label=f"worst: {labels([worst.name])[0]}")
    axes.set(
        xlabel=f"Radius ({result.results[0].norm})",
        ylabel=metric.axis,
        ylim=(-2, 102) if metric.unit.is_share else None,
    )
    axes.legend()


def pretrain_curves(results: Sequence[AtShift], axes: Any) -> None:
    """Both arms' accuracy against the shift."""
    for name, style, color in (("scratch", "D--", GREY), ("pretrained", "o-", BLUE)):
        arm = [getattr(each, name) for each in results]
        values, bars = error_bars([each.accuracy for each in arm], [each.ci for each in arm])
        axes.errorbar(
            [each.shift for each in results], values, yerr=bars, fmt=style, color=color, capsize=2, label=name
        )
    axes.set(xlabel="Shift", ylabel="Accuracy (%)")
    axes.legend()


def estimate_curves(curves: dict[str, list[tuple[float, Any]]], x: str, y: str, unit: Unit, axes: Any) -> None:
    """A sweep's means against one setting, a curve for each name."""
    for label, pairs in zip(labels(list(curves)), curves.values(), strict=True):
        if pairs := sorted(pairs, key=lambda pair: pair[0]):
            values, bars = error_bars([e.mean for _, e in pairs], [e.ci for _, e in pairs], unit)
            places = [place for place, _ in pairs]
            axes.errorbar(places, values, yerr=bars, fmt="o-", capsize=2, label=label)
    axes.set(xlabel=printable(x), ylabel=y)
    if x == "ε" and min(place for pairs in curves.values() for place, _ in pairs) > 0:
        log_axis(axes.xaxis)
    if 1 < len(curves) <= 10:
        axes.legend(fontsize=8)


def quality_curves(
    places: Sequence[float], found: Sequence[Any], plain: Any, x: str, metric: Metric, axes: Any
) -> None:
    """The overall and the worst slice's figure at each place, with a dashed line for each without privacy."""
    for field, name, color in (("overall", "all rows", BLUE), ("worst", "worst slice", RED)):
        pairs = [(place, mean) for place, each in zip(places, found, strict=True) if (mean := getattr(each, field))]
        if pairs:
            values, bars = error_bars([e.mean for _, e in pairs], [e.ci for _, e in pairs], metric.unit)
            axes.errorbar(
                [place for place, _ in pairs], values, yerr=bars, fmt="o-", color=color, capsize=2, label=name
            )
        if level := getattr(plain, field):
            label = f"{name}, without privacy"
            axes.axhline(metric.unit.scale * level.mean, color=color, linestyle="--", linewidth=1, label=label)
    low, high = axes.get_ylim()
    if low < 0 < high:  # An R² far below zero would flatten the rest.
        axes.set_ylim(max(low, -0.1 * metric.unit.scale), min(high, 1.05 * metric.unit.scale * metric.most))
    _ticks_at(places, axes)
    axes.set(xlabel=x, ylabel=metric.axis)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, fontsize=8)


def attacker_curves(epsilons: Sequence[float], odds: Sequence[Any], axes: Any) -> None:
    """The most true positives that any attack can reach at each ε, a curve for each rate of false ones."""
    for rate in reversed(odds[0].tpr_at_fpr):
        found = [100 * each.tpr_at_fpr[rate] for each in odds]
        axes.plot(epsilons, found, "o-", label=f"at {100 * float(rate):g}% false positives")
    _ticks_at(epsilons, axes)
    axes.set(xlabel="ε", ylabel="True positives, at most (%)")
    axes.legend(fontsize=8)


def _ticks_at(places: Sequence[float], axes: Any) -> None:
    axes.set(xscale="log")
    axes.set_xticks(places, [f"{place:g}" for place in places])
    axes.minorticks_off()


def estimate_bars(names: list[str], estimates: list[Any], unit: Unit, axes: Any) -> None:
    """A sweep's means, a row for each name."""
    rows = [row for row, estimate in enumerate(estimates) if estimate]
    known = [estimates[row] for row in rows]
    if known:
        values, bars = error_bars([e.mean for e in known], [e.ci for e in known], unit)
        axes.errorbar(values, rows, xerr=bars, fmt="o", color=BLUE, capsize=2)
    name_rows(axes, names)


def image_grid(images: Sequence[Any], axes: Any, columns: int = 6) -> None:
    """Pictures with captions. Each has `pixels` as (channels, height, width), and a `caption`."""
    axes.axis("off")
    rows = -(-len(images) // columns)
    for index, image in enumerate(images):
        cell = axes.inset_axes(
            [index % columns / columns + 0.01, 1 - (index // columns + 1) / rows, 1 / columns - 0.02, 0.78 / rows]
        )
        pixels = np.moveaxis(image.pixels[:3] if len(image.pixels) >= 3 else image.pixels[:1], 0, -1).astype(float)
        cell.imshow((pixels - pixels.min()) / (np.ptp(pixels) or 1), cmap="gray")
        cell.set_title(labels([image.caption])[0], fontsize=7)
        cell.axis("off")


def _rates(curves: dict[str, Sequence[tuple[float, float]]], axes: Any) -> None:
    least = min(x for curve in curves.values() for x, _ in curve)
    for name, curve in curves.items():
        axes.plot(*zip(*[point for point in curve if point[1] > 0], strict=True), ".-", label=name)
    axes.plot([least, 1], [least, 1], "--", color=GREY, label="guessing")
    log_axis(axes.xaxis)
    log_axis(axes.yaxis)
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    axes.legend(fontsize=8)


def roc_curves(attacks: Sequence[Any], axes: Any) -> None:
    """Each membership attack's true against its false positives."""
    _rates({attack.attack: attack.roc for attack in attacks}, axes)


def tradeoff_curve(points: Sequence[Any], axes: Any) -> None:
    """What no attack can exceed."""
    _rates({"upper bound": [(point.fpr, point.tpr) for point in points]}, axes)


def series_curves(series: Any, axes: Any) -> None:
    """A budget's figures against their variable."""
    for name, values in series.values.items():
        axes.plot(series.points, values, "o-", label=name)
    for axis, least in ((axes.xaxis, min(series.points)), (axes.yaxis, min(map(min, series.values.values())))):
        if least > 0:
            log_axis(axis)
    axes.set(xlabel=series.variable, ylabel=series.unit)
    axes.legend(fontsize=8)


def two_vectors(record: Sequence[float], query: Sequence[float], axes: Any) -> None:
    """A record beside its most revealing query, where they are not pictures."""
    axes.plot(record, "o", color=BLUE, fillstyle="none", label="record")
    axes.plot(query, ".", color=RED, label="query")
    axes.set(xlabel="Encoded feature", ylabel="Value")
    axes.legend()
