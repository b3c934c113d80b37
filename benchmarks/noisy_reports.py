"""How much wider --report-epsilon 1 makes an interval, and how often the interval holds the truth.

    python benchmarks/noisy_reports.py [TRIALS] [NAME ...]

Each trial draws new test rows from a made-up population, and makes a noisy report of them. The first slice is the one
that is measured. The truth is the exact figure of a million rows.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from dpaudit import notices
from dpaudit.audits.disparity import measure_disparity
from dpaudit.audits.noisy import noisy_disparity, report_survey
from dpaudit.config.run import DecisionOptions
from dpaudit.data.names import Column, Groups
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.tasks import TASKS

POPULATION, EXACT_TRIALS = 1_000_000, 60


def groups_of(rng, sizes, second, declared):
    """The column `a` with slices of these sizes, and perhaps `b`, with so many even slices."""
    columns = {"a": Column(np.repeat(np.arange(len(sizes)), sizes), tuple(f"a{index}" for index in range(len(sizes))))}
    if second:
        columns["b"] = Column(rng.integers(0, second, sum(sizes)), tuple(f"b{index}" for index in range(second)))
    return {
        title: Groups(each.codes, each.names, each, each.names if declared else ()) for title, each in columns.items()
    }


def two_classes(rng, groups, middle=-1.5, spread=2.5):
    """Calibrated probabilities, which say less in the first slice."""
    first = groups["a"].codes == 0
    chance = special.expit(rng.normal(middle, np.where(first, spread, 1.2 * spread)))
    label = (rng.random(len(first)) < chance).astype(int)
    return Examples(["0", "1"], label, groups, (chance > 0.5).astype(int), scores=np.column_stack([1 - chance, chance]))


def ten_classes(rng, groups):
    label = rng.integers(0, 10, len(groups["a"]))
    is_right = rng.random(len(label)) < np.where(groups["a"].codes == 0, 0.8, 0.85)
    return Examples(list("0123456789"), label, groups, np.where(is_right, label, (label + 1) % 10))


def amounts(rng, groups, errors, times=1.3):
    """The first slice's errors are so many times the others'."""
    first = groups["a"].codes == 0
    predicted = rng.normal(20, 3, len(first))
    observed = predicted + errors(rng, len(first)) * np.where(first, times, 1)
    return Examples([], observed, groups, predicted, task=TASKS["regression"])


def log_normal(rng, rows):
    return rng.lognormal(0, 1, rows) - np.exp(0.5)


normal = partial(amounts, errors=lambda rng, rows: rng.normal(0, 1, rows))
laplace = partial(amounts, errors=lambda rng, rows: rng.laplace(0, 1, rows))
skewed = partial(amounts, errors=log_normal)
claims = partial(amounts, errors=lambda rng, rows: (rng.random(rows) < 0.05) * rng.exponential(20, rows) - 1)


def skewed_in_first(rng, groups):
    """The other slices' errors are normal."""
    first = groups["a"].codes == 0
    return amounts(rng, groups, lambda rng, rows: np.where(first, log_normal(rng, rows), rng.normal(0, 1, rows)))


ONE, EVEN = (300, 2700), (300, 300)
# The model, the sizes of the first column's slices, and the second column's number of slices.
CASES = {
    "classes, one column": (two_classes, ONE, 0),
    "classes, two columns": (two_classes, ONE, 2),
    "classes, all slices of 300": (two_classes, EVEN, 0),
    "classes, two columns of 300": (two_classes, EVEN, 2),
    "classes, 92% right": (partial(two_classes, middle=-2, spread=6.5), ONE, 0),
    "classes, 40 rows": (two_classes, (40, 2960), 0),
    "classes, 2% positive": (partial(two_classes, middle=-5, spread=1.5), (3000, 7000), 0),
    "classes, ten": (ten_classes, ONE, 0),
    "normal, one column": (normal, ONE, 0),
    "normal, two columns": (normal, ONE, 2),
    "normal, all slices of 300": (normal, EVEN, 0),
    "normal, all slices of 150": (normal, (150, 150), 0),
    "normal, 5 times the errors": (partial(normal, times=5), ONE, 0),
    "normal, 40 rows": (normal, (40, 2960), 0),
    "laplace, one column": (laplace, ONE, 0),
    "log-normal, one column": (skewed, ONE, 0),
    "log-normal, all slices of 300": (skewed, EVEN, 0),
    "log-normal, first slice only": (skewed_in_first, ONE, 0),
    "claims, 5% of rows": (claims, ONE, 0),
    "claims, all slices of 300": (claims, EVEN, 0),
}


def figures(found):
    """By name, the value and interval of the first slice's figures, of the overall ones, and of the gaps."""
    listed = {}
    for prefix, each in (("", found.by_group[0]), ("overall ", found.overall)):
        listed |= {prefix + row.metric.name: (row.value, row.ci) for row in map(each.estimate, each.metrics)}
        listed[f"{prefix}level"] = each.observed_over_expected, each.observed_over_expected_ci
    for name in ("group", "demographic_parity", "equalized_odds", "demographic_parity_ratio"):
        if gaps := getattr(found.gaps, name):
            listed[f"{name} gap"] = gaps["a"].value, gaps["a"].ci
    return listed


def run(name, trials):
    model, sizes, second = CASES[name]
    rng = np.random.default_rng(0)

    def draw(times=1):
        return model(rng, groups_of(rng, [times * size for size in sizes], second, declared=min(sizes) < 100))

    population = draw(POPULATION // sum(sizes))
    truth = figures(measure_disparity(replace(population, groups={"a": population.groups["a"]})))
    covered, widths, exact_widths, exact_covered, refused = *(defaultdict(list) for _ in range(4)), 0
    for trial in range(trials):
        examples = draw()
        try:
            noisy = noisy_disparity(examples, report_survey(1, 1e-5, trial), DecisionOptions())
        except InputError:
            refused += 1
            continue
        reports = [(noisy, covered, widths)]
        if trial < EXACT_TRIALS:
            reports.append((measure_disparity(examples), exact_covered, exact_widths))
        for found, hits, lengths in reports:
            for figure, (_, ci) in figures(found).items():
                if ci and truth[figure][0] is not None:
                    hits[figure].append(ci[0] <= truth[figure][0] <= ci[1])
                    lengths[figure].append(ci[1] - ci[0])
    print(f"{name}: {refused} of {trials} refused")
    for figure, hits in covered.items():
        paired = np.median(widths[figure]) / np.median(exact_widths[figure])
        line = f"  {figure:30} {truth[figure][0]:7.3f}  covers {np.mean(hits):6.1%}"
        exact = np.mean(exact_covered[figure])
        print(f"{line} (exact {exact:4.0%})  width ×{paired:.2f}  given {len(hits) / trials:.0%}")


if __name__ == "__main__":
    with notices.ignored():
        for case in CASES:
            if not sys.argv[2:] or any(word in case for word in sys.argv[2:]):
                run(case, int(sys.argv[1]) if sys.argv[1:] else 400)
