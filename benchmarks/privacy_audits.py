"""The empirical privacy audits, and the two ways of training beyond DP-SGD on records.

python benchmarks/privacy_audits.py membership|exposure|users --data FASHION_MNIST_FOLDER
python benchmarks/privacy_audits.py hidden_state --data adult.csv
python benchmarks/privacy_audits.py canary
"""

import argparse
import math
import tempfile

import numpy as np
import torch
from common import load_dataset, train
from scipy.stats import spearmanr

import dpaudit
from dpaudit.audits.exposure.leave_one_out import make_kernel
from dpaudit.audits.exposure.process import Process
from dpaudit.config import build_settings
from dpaudit.data.dataset import Dataset
from dpaudit.evaluation.roc import separation
from dpaudit.models.personal import PersonalHeads, fit_heads
from dpaudit.privacy.accounting import solve_noise
from dpaudit.privacy.gaussian import gaussian_epsilon


def membership(data):
    """An MLP on a tenth of the training images; without privacy it is trained until it overfits."""
    base = {"data": data, "thin": dict.fromkeys("0123456789", 0.1), "arch": "mlp", "batch_size": 256, "seed": 0}
    overfitted = {"no_privacy": True, "optimizer": "adam", "lr": 0.002, "epochs": 60, "average": 0.95}
    for name, options in (("non-private", overfitted), ("ε 8", {"epsilon": 8}), ("ε 1", {"epsilon": 1})):
        with tempfile.TemporaryDirectory() as folder:
            trained = dpaudit.train(**base, **options, out=f"{folder}/model.pt")
            result = dpaudit.membership(f"{folder}/model.pt", attack="all", references=4)
        print(f"{name}: test accuracy {trained.overall.accuracy:.1%}, {result.attacks[0].members} members")
        for each in result.attacks:
            rates = ", ".join(f"{rate:.1%}" for rate in each.tpr_at_fpr.values())
            print(
                f"  {each.attack}: AUC {each.auc:.3f} ({each.ci[0]:.3f} to {each.ci[1]:.3f}); TPR {rates}", flush=True
            )


def exposure(data, records=2000, models=48):
    """Each record's exposure, against how well its own confidence tells the models that saw it from the rest."""
    settings = build_settings(
        {
            "data": data,
            "arch": "mlp",
            "no_privacy": True,
            "optimizer": "adam",
            "lr": 0.002,
            "epochs": 60,
            "batch_size": 200,
        }
    )
    dataset, rng = load_dataset(settings), np.random.default_rng(0)
    rows = dataset.train.take(np.arange(records))
    inside = rng.random((models, records)).argsort(0) < models // 2
    confidences = []
    for seed, chosen in enumerate(inside):
        half = Dataset("half", dataset.layout, rows.take(np.flatnonzero(chosen)), rows)
        confidences.append(train(half, settings.replace(seed=seed)).subject.examples.confidence)
    success = [
        separation(own[saw], own[~saw]).auc for own, saw in zip(np.transpose(confidences), inside.T, strict=True)
    ]
    distance, kl = Process(dataset.layout, rows, make_kernel("nngp"), settings.ridge).leave_one_out.scores()
    print(
        f"{records} records: Spearman {spearmanr(kl, success)[0]:.3f} for KL, "
        f"{spearmanr(distance, success)[0]:.3f} for mean distance"
    )


def canary(data):
    for epsilon in (1, 4, 8):
        bounds = [dpaudit.canary(epsilon=epsilon, seed=seed).epsilon_lower_bound for seed in range(5)]
        print(f"claimed {epsilon}: lower bounds {np.round(bounds, 2).tolist()}, mean {np.mean(bounds):.2f}", flush=True)


def _best(name, candidates, run):
    """Choose by a split with another seed, then report three seeds on the usual one."""
    options = max(candidates, key=lambda each: run(each | {"split_seed": 1, "seed": 100}))
    found = [100 * run(options | {"seed": seed}) for seed in range(3)]
    print(f"{name} {options}: {np.mean(found):.2f} ± {np.std(found, ddof=1):.2f}", flush=True)


def hidden_state(data):
    """The same algorithm and neighbours twice, with the noise that each accounting needs for ε."""
    base = {"data": data, "label": "Salary", "hidden_state": True, "preprocessing": "data"}

    def run(options):
        return dpaudit.train(**base, **options).overall.accuracy

    for epsilon in (0.25, 1):
        recipes = [{"epochs": e, "weight_decay": w} for e in (10, 30, 100, 300) for w in (1e-4, 1e-3)]
        _best(f"ε {epsilon}, hidden state", [recipe | {"epsilon": epsilon} for recipe in recipes], run)
        for recipe in recipes:
            recipe["sigma"] = solve_noise(
                lambda z, e=recipe["epochs"]: gaussian_epsilon(2 * math.sqrt(e) / z, 1e-5), epsilon, 10
            )
        _best(f"ε {epsilon}, composition", recipes, run)


def users(data):
    base = {"data": data, "simulate_users": 1000, "classes_per_user": 2, "epsilon": 1, "arch": "mlp", "width": 32}
    base |= {"steps": 50, "batch_size": 300}
    dataset = load_dataset(build_settings(base))

    def report(name, correct):
        by_user = np.sort([correct[rows].mean() for rows in dataset.test.users.members() if len(rows)])
        print(f"{name}: {correct.mean():.2%}, worst decile {by_user[: len(by_user) // 10].mean():.2%}", flush=True)

    for name, personal in (("one shared private model", False), ("CENTAUR", True)):
        for seed in range(3):
            trained = train(dataset, build_settings(base | {"personal_heads": personal, "seed": seed}))
            report(f"{name}, seed {seed}", trained.subject.examples.correct)
    correct = np.zeros(len(dataset.test), bool)
    for own, tested in zip(dataset.train.users.members(), dataset.test.users.members(), strict=True):
        x, unseen = (
            torch.tensor(rows.x[index]).flatten(1)[None] / 255
            for rows, index in ((dataset.train, own), (dataset.test, tested))
        )
        head = fit_heads(x, torch.tensor(dataset.train.y[own])[None], 10)
        correct[tested] = PersonalHeads.apply_to(unseen, head)[0].argmax(1).numpy() == dataset.test.y[tested]
    report("each user alone, with a linear model on the pixels", correct)


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (membership, exposure, canary, hidden_state, users)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--data")
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments.data)
