"""How well `sweep` forecasts a whole data set from a quarter of it.

python benchmarks/more_rows.py adult.csv --label Salary --group sex
python benchmarks/more_rows.py bike.csv.gz --label rentals --group season --task regression
python benchmarks/more_rows.py mnist --seeds 1

A table is split into training and test rows once, and a folder of IDX files has its own split. The sweep gets a random
quarter of each side, as a user with a quarter of the data would. It is run again with all the test rows, which tells
the forecast's own error from the luck of a small test set.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import dpaudit
from dpaudit.config.run import DataConfig
from dpaudit.data.loading import load_source
from dpaudit.studies.sweep import choice


def write_table(rows, path):
    rows.to_csv(path.with_suffix(".csv"), index=False)
    return path.with_suffix(".csv")


def write_images(part, path):
    np.savez(path, x=part.array[np.arange(len(part))], y=np.array(part.labels.names)[part.labels.codes])
    return path.with_suffix(".npz")


def files_of(data, folder, rng):
    """The paths of the training and the test rows: all of them, and a quarter."""
    if Path(data).is_dir():
        source = load_source(DataConfig(data=data))
        sides, write = (source.main, source.test), write_images
    else:
        table = pd.read_csv(data, skipinitialspace=True)
        is_held = rng.random(len(table)) < 0.2
        sides, write = (table[~is_held], table[is_held]), write_table
    whole = [write(side, folder / f"whole-{index}") for index, side in enumerate(sides)]
    quarters = [side.take(rng.permutation(len(side))[: len(side) // 4]) for side in sides]
    return whole, [write(side, folder / f"quarter-{index}") for index, side in enumerate(quarters)]


def figures(quality):
    return np.array([quality.overall.mean, quality.worst.mean if quality.worst else np.nan])


def whole_figures(metric, results):
    """Means over the runs, overall and in the slice whose mean is the worst."""
    overall = np.mean([getattr(each.overall, metric) for each in results])
    slices = [[getattr(one, metric) for one in each.measured_slices if one.n >= 30] for each in results]
    return np.array([overall, np.nanmin(np.array(slices, float).mean(0))])


parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--label")
parser.add_argument("--group")
parser.add_argument("--task")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--epsilon", type=float, nargs="+", default=[1.0])
parser.add_argument("--quarter", type=int, default=0, help="Seeds the split and the quarter.")
given = parser.parse_args()
options = {"label": given.label, "group": given.group, "task": given.task}
# Only the forecast for four times the rows is needed, and no other run has a part in it.
choice.EPSILONS, choice.MULTIPLES = (), (4,)

with tempfile.TemporaryDirectory() as folder:
    (train, test), (few_train, few_test) = files_of(given.data, Path(folder), np.random.default_rng(given.quarter))
    for epsilon in given.epsilon:
        swept = {
            name: dpaudit.sweep(
                data=few_train, test_data=rows, epsilon=epsilon, seeds=given.seeds, seed=0, **options
            ).choice
            for name, rows in (("a quarter of the test rows", few_test), ("all the test rows", test))
        }
        runs = [
            dpaudit.audit(data=train, test_data=test, epsilon=epsilon, seed=seed, skip="twin,fnr,attack", **options)
            for seed in range(given.seeds)
        ]
        metric = swept["all the test rows"].metric
        truth = whole_figures(metric, [each.disparity for each in runs])
        print(f"ε {epsilon:g}, {metric} overall and in the worst slice. The whole: {truth.round(4)}")
        for name, found in swept.items():
            (now,), (forecast,) = found.by_epsilon, found.forecasts
            print(
                f"  On {name}: the quarter {figures(now).round(4)}, forecast {figures(forecast).round(4)}, "
                f"error {(figures(forecast) - truth).round(4)}, from new rows {forecast.from_new_rows:.4f}",
                flush=True,
            )
