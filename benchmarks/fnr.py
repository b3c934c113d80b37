"""How well the effective feature-to-noise ratio, before training, ranks each slice's cost of privacy.

    python benchmarks/fnr.py --mnist FOLDER --fashion FOLDER --cifar FOLDER --adult FILE --costs costs.json

Then it follows `fnr`'s advice in two settings. fnr_costs.py holds the settings and measures the costs.
"""

import numpy as np
from fnr_costs import CHOOSING, REPORTING, load, measured_costs, parse_arguments, source_of
from scipy.stats import spearmanr

import dpaudit
from dpaudit.audits.fnr.measure import measure_fnr, piloted_subject
from dpaudit.commands import resolve


def correlation(scores, costs):
    return 0.0 if np.ptp(scores) == 0 else -spearmanr(scores, costs).statistic


def rank(half, arguments, costs):
    rows = []
    for setting in half:
        _, settings = load(setting, arguments)
        subject = piloted_subject(source_of(setting[0]), resolve.data(settings), resolve.training(settings))
        result = measure_fnr(subject, what_if=False)
        signals = [each for each in result.by_cell or result.by_class if each.title in costs[str(setting)]]
        runs = np.array([costs[str(setting)][each.title] for each in signals])
        estimators = {
            "effective ratio": [each.effective_fnr for each in signals],
            "without the clip factor": [each.share * each.fnr for each in signals],
            "share alone": [each.share for each in signals],
            "(one run's cost against the other's)": None,
        }
        rows.append(
            {
                name: correlation(v, runs.mean(1)) if v else correlation(-runs[:, 0], runs[:, 1])
                for name, v in estimators.items()
            }
        )
        print(" ", setting, ", ".join(f"{value:.2f}" for value in rows[-1].values()), flush=True)
    for name in rows[0]:
        print(f"{name}: {np.mean([row[name] for row in rows]):.3f}")


def follow_advice(title, options, add_records):
    """The weakest slice's accuracy over three seeds: as it is, and with each piece of advice taken."""
    first = dpaudit.fnr(**options)
    advice = first.advice[0]
    weakest = next(each for each in first.by_cell or first.by_class if each.title == advice.title)
    print(f"{title}: {advice.title} has {weakest.effective_fnr:.3g}, and the median is {advice.target:.3g}")
    for name, changes in {
        "as it is": {},
        f"--sigma {advice.sigma:.3g}": {"sigma": advice.sigma},
        f"{advice.added_records} added records": add_records(weakest.n + advice.added_records),
    }.items():
        audits = [dpaudit.audit(**options | changes, seed=seed, skip=["twin", "attack", "fnr"]) for seed in range(3)]
        tables = [audit.disparity.by_cell or audit.disparity.by_class for audit in audits]
        own = np.mean([each.accuracy for table in tables for each in table if each.title == advice.title])
        middle = np.mean([np.median([each.accuracy for each in table]) for table in tables])
        after = dpaudit.fnr(**options | changes)
        ratio = next(each.effective_fnr for each in after.by_cell or after.by_class if each.title == advice.title)
        print(f"  {name}: ratio {ratio:.3g}, accuracy {own:.1%}, median slice {middle:.1%}", flush=True)


def synthetic_with(weak):
    return {"synthetic": {"records": 800 + weak, "shares": [400, 200, 200, weak]}}


if __name__ == "__main__":
    arguments = parse_arguments()
    costs = measured_costs(arguments)
    for title, half in (("Settings used to choose the estimator", CHOOSING), ("Held-out settings", REPORTING)):
        print(title)
        rank(half, arguments, costs)
    follow_advice("Synthetic", {"sigma": 4, "steps": 140, "batch_size": 128}, synthetic_with)
    mnist = {"data": arguments.mnist, "arch": "linear", "sigma": 8, "steps": 600, "lr": 0.05, "thin": {"0": 0.05}}
    follow_advice("MNIST with 5% of the 0s", mnist, lambda rows: {"thin": {"0": min(1, rows / 5923)}})
