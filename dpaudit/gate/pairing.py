"""Lining an earlier report up with a new audit, row by row."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dpaudit import notices
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.metrics import Metric, estimate
from dpaudit.evaluation.outcomes import unsealed
from dpaudit.evaluation.partitions import Partition, partitions_of
from dpaudit.evaluation.slices import Keyed, Tabled


class Pairing(NamedTuple):
    """A slice's rows that went from right to wrong, and the other way, out of `n`. All count as independent rows."""

    lost: float
    won: float
    n: float


def pair_slices(old: Tabled, new: Tabled) -> dict[str, Pairing]:
    """By title, each slice that holds the same rows in both."""
    table: Examples | None = new.table
    was_right = None if table is None else unsealed(old.outcomes or (), table)
    if table is None or was_right is None:
        return {}
    before = Metric(was_right.mean(0), "mean")
    change = before.values - np.mean([run.correct for run in table.runs], 0)
    fall = replace(before, values=change, form="difference", users=table.users)
    with notices.ignored():
        partitions = partitions_of(table)
    reported = {each.title: each for each in (old.overall, *old.by_class, *old.by_group, *old.by_cell)}
    pairings = {}
    for partition in (
        Partition.whole(len(table)),
        partitions.classes,
        *partitions.all_groups(),
        *partitions.cells.values(),
    ):
        accuracies, found = estimate(before, partition).values, estimate(fall, partition)
        counts = np.array([found.gains, found.losses, found.n]) / found.inflation
        for index, key in enumerate(partition.keys):
            each = reported.get(Keyed(**key).title)
            # A group may have been edited or binned anew, and then holds other rows under the same name.
            if each and each.n == found.n[index] and np.isclose(each.accuracy or 0, accuracies[index]):
                pairings[each.title] = Pairing(*counts[:, index].tolist())
    return pairings
