"""Earlier trainings of the same weights, and what they mean for ε."""

from dataclasses import dataclass

import numpy as np

from dpaudit.data.dataset import Dataset
from dpaudit.data.overlap import beyond_chance
from dpaudit.errors import InputError
from dpaudit.notices import Notice, caveat
from dpaudit.privacy.ledger import Ledger


@dataclass(frozen=True)
class Stage:
    """One earlier training. `hashes` are its rows, if known; `ledger` is None without DP-SGD."""

    ledger: Ledger | None
    hashes: np.ndarray | None
    duplicate_rate: float = 0.0
    unit: str = "record"
    caveats: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Inheritance:
    """What a run takes over from the weights that it starts from."""

    stages: tuple[Stage, ...] = ()
    spent: Ledger = ()  # On the rows of this run.
    caveats: tuple[Notice, ...] = ()

    @property
    def steps(self) -> int:
        """All noised steps so far, on any rows."""
        return sum(entry.steps for stage in self.stages for entry in stage.ledger or ())


def inherit(stages: list[Stage], dataset: Dataset, unit: str, is_private: bool) -> Inheritance:
    """Every earlier stage that may have seen these rows adds to their ε."""
    train, test = dataset.train.hashes(), dataset.test.hashes()
    spent: Ledger = ()
    caveats = [each for stage in stages for each in stage.caveats]
    for stage in stages:
        if _saw(stage, test):
            raise InputError(
                "The --init model was trained on these test rows. Use its --split-seed and --test-fraction."
            )
        if not is_private:
            continue
        shares_rows = stage.hashes is None or np.isin(train, stage.hashes).any()
        # Other rows can still be the same users' rows.
        if stage.ledger is not None and (shares_rows or unit == "user"):
            if stage.unit != unit:
                raise InputError(
                    f"The --init model is private for each {stage.unit}, which cannot add to ε for each {unit}."
                )
            spent += stage.ledger
        elif stage.ledger is not None:
            caveats.append(caveat("disjoint-stages"))
        elif stage.hashes is not None and (np.isin(train, stage.hashes).all() or _saw(stage, train)):
            raise InputError(
                "The --init model saw these training rows outside DP-SGD's accounting, so no ε would hold for them. "
                "Start from a model trained on other, public data."
            )
        else:
            caveats.append(caveat("public-start"))
    return Inheritance(tuple(stages), spent, tuple(caveats))


def _saw(stage: Stage, hashes: np.ndarray) -> bool:
    return stage.hashes is not None and beyond_chance(np.isin(hashes, stage.hashes), stage.duplicate_rate)
