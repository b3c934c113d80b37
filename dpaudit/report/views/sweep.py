"""The view of `sweep`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dpaudit.config.options import parse_number
from dpaudit.errors import counted
from dpaudit.report import drawing
from dpaudit.report.blocks import Block, Bullets, Heading, PageOnly, Plot, Table, Text, number
from dpaudit.report.views.choice import choice_blocks, mean_cell
from dpaudit.stats import rounded_up
from dpaudit.studies.sweep import SweepResult
from dpaudit.studies.sweep.grid import describe
from dpaudit.studies.sweep.points import Point
from dpaudit.tasks import HEADLINES
from dpaudit.tasks.metric import AMOUNT, SHARE, Unit

_COLUMNS = {
    "accuracy": "Accuracy",
    "worst_accuracy": "Worst slice",
    "rmse": "RMSE",
    "worst_rmse": "Worst slice",
    "loss": "Loss",
    "worst_loss": "Worst slice",
    "gap": "Gap",
    "privacy_cost_gap": "Cost gap",
    "robust_accuracy": "Robust",
    "robust_rmse": "Robust",
    "membership_auc": "Leak AUC",
}


def sweep_blocks(result: SweepResult) -> list[Block]:
    """A row for each point, with plots, the best settings and any failures."""
    if result.choice:
        return choice_blocks(result, result.choice)
    points, keys = result.results, list(result.results[0].settings)
    metric = next(each for each in HEADLINES if each.name in points[0].figures)
    if keys == ["method"]:
        points = sorted(points, key=lambda point: metric.badness(point.figures[metric.name].mean))
    shown = [name for name in _COLUMNS if any(name in point.figures for point in points)]
    shown = [name for name in shown if name != "loss" or metric.name == "loss"]
    names = [", ".join(point.settings.values()) for point in points]
    rows = [
        [
            name,
            "none" if point.epsilon is None else rounded_up(point.epsilon),
            *(mean_cell(point.figures.get(column), metric.unit) for column in shown),
        ]
        for name, point in zip(names, points, strict=True)
    ]
    found: list[Block] = [
        Heading("Sweep"),
        Text(
            f"{'Percentages, as means' if metric.unit.is_share else 'Means'} over {counted(result.seeds, 'seed')} "
            "± their 95% intervals. ε is per run. "
            f"Runs: {result.computed:,} computed, {result.reused:,} reused."
        ),
        Table([", ".join(keys), "ε", *(_COLUMNS[name] for name in shown)], rows, whole=True),
        *_plots(points, shown, names, metric.unit),
        PageOnly([_details(points, names, ", ".join(keys))]),
        Text("The best private settings, by their means:"),
        Bullets([f"{_COLUMNS[name]}: {describe(label)}" for name, label in result.best.items()]),
    ]
    if result.checks:
        meeting = [describe(point.settings) for point in points if point.verdict == "pass"]
        found.append(Text(f"Meeting the policy: {'; '.join(meeting) or 'no setting'}.", "strong"))
        unmet = [
            f"{describe(p.settings)}: {p.verdict} ({', '.join(p.unmet_rules or ['a run failed'])})"
            for p in points
            if p.verdict != "pass"
        ]
        found.append(Bullets(unmet[:20], "quiet"))
    if result.failures:
        failed = [f"{describe(each.settings)}, {each.run}: {each.error}" for each in result.failures]
        found += [Heading("Failed runs"), Bullets(failed[:20])]
    return found


def _details(points: list[Point], names: list[str], header: str) -> Table:
    titles = {"r2": "R²"} if "rmse" in points[0].figures else {"loss": "Loss", "robust_loss": "Adversarial loss"}
    if "perplexity" in points[0].figures:
        titles = {"perplexity": "Perplexity", "gain": "Gain over the base"}
    titles["weight_norm"] = "Weight norm"
    rows = [
        [
            name,
            point.worst_slice,
            *(mean_cell(point.figures.get(key), AMOUNT) for key in titles),
            number(point.noise_walk),
        ]
        for name, point in zip(names, points, strict=True)
    ]
    return Table([header, "Worst slice", *titles.values(), "√T·σ_n"], rows, labels=2, whole=True)


def _axis(points: list[Point]) -> tuple[str, str, Callable[[Point], float | None]] | None:
    """The setting to plot against: its key, its title and each point's place."""

    def numeric(text: str) -> float | None:
        try:
            return parse_number(text)
        except ValueError:
            return None

    keys = [key for key in points[0].settings if len({numeric(point.settings[key]) for point in points} - {None}) > 1]
    if noise := next((key for key in keys if key in ("epsilon", "sigma")), None):
        return noise, "ε", lambda point: point.epsilon
    return (keys[0], keys[0], lambda point: numeric(point.settings[keys[0]])) if keys else None


def _of_cell(points: list[Point], cell: str, field: str, x: Callable[[Point], float | None]) -> list[tuple[Any, Any]]:
    return [(x(point), getattr(each, field)) for point in points for each in point.slices if each.name == cell]


def _plots(points: list[Point], shown: list[str], names: list[str], unit: Unit) -> list[Block]:
    axis = _axis(points)
    if axis is None:
        bars = [(name, [point.figures.get(name) for point in points]) for name in shown]
        height = 0.9 + 0.3 * min(len(points), 30)
        return [
            Plot(unit.axis(_COLUMNS[name]), partial(drawing.estimate_bars, names[:30], each[:30], unit), height)
            for name, each in bars
        ]
    key, title, place = axis
    lines: dict[str, list[Point]] = {}
    for point in points:
        lines.setdefault(describe({k: v for k, v in point.settings.items() if k != key}), []).append(point)

    def plot(y: str, curves: dict[str, list[tuple[Any, Any]]], x: str = title) -> list[Block]:
        curves = {name: [pair for pair in pairs if None not in pair] for name, pairs in curves.items()}
        draw = partial(drawing.estimate_curves, curves, x, y, SHARE if y.endswith("(%)") else AMOUNT)
        return [Plot(f"{y} against {x}", draw)] if any(curves.values()) else []

    def of_figure(name: str, x: Callable[[Point], float | None]) -> dict[str, list[tuple[Any, Any]]]:
        return {line: [(x(point), point.figures.get(name)) for point in members] for line, members in lines.items()}

    found = [block for name in shown for block in plot(unit.axis(_COLUMNS[name]), of_figure(name, place))]
    cells = [each.name for each in points[0].slices if each.class_name is not None and each.group]
    if len(lines) == 1 and len(cells) <= 8:
        # A cell's loss follows the noise itself, not ε.
        x_title, x = ("σ_n", lambda point: point.sigma_n) if title == "ε" else (title, place)
        for field, y in (("loss", "Loss"), ("robust_loss", "Adversarial loss")):
            found += plot(y, {cell: _of_cell(points, cell, field, x) for cell in cells}, x_title)
    if len({point.noise_walk for point in points} - {None}) > 1:
        for name, y in (("robust_loss", "Adversarial loss"), ("weight_norm", "Weight norm")):
            found += plot(y, of_figure(name, lambda point: point.noise_walk), "√T·σ_n")
    return found
