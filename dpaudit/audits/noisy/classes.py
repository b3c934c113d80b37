"""Accuracy and the rates of a positive class, from noisy sums.

Four sums give a slice's whole confusion matrix: its rows, and those that are right, selected and positive. Asking for
these, and not for the four cells, lets accuracy have the largest part of the budget.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.audits.noisy.scores import Scores, ask_bins, ask_scores
from dpaudit.audits.noisy.sums import ROWS, Sums, Term, noisy_sums, quotient, share
from dpaudit.audits.noisy.tables import CLASS, Axis, Key, Tables, Titles, cells_of, class_axis, shares_of, table_needs
from dpaudit.evaluation.estimates import Estimates
from dpaudit.evaluation.examples import Examples
from dpaudit.privacy.ledger import Ledger, Query

_LEAST_SCORED = 100  # In rows for each deviation of the whole budget's noise. With fewer, an AUC would say nothing.
_SCORES_NEED, _RARE_SCORES_NEED = 0.15, 1.0  # Beside a table's need. For a rare outcome, AUC is the headline.
_BEARABLE_NEED = 1.55
_COLLAPSE_TAIL = 1e-4


@dataclass(frozen=True)
class Classes:
    """What the noisy answers say of a classifier. With several labels, `classes` is empty."""

    tables: Tables
    classes: list[str]
    positive: int | None
    scores: Scores | None
    has_scores: bool  # Whether the model gives probabilities, even if no query was of them.

    def sizes(self, keys: Sequence[Key]) -> tuple[np.ndarray, np.ndarray]:
        """The noisy size of each slice, and the deviation of that noise."""
        sums = self.tables.of(keys)
        rows = self._accuracy_forms(sums, keys)[1]
        return sums.total(rows), np.sqrt(sums.noise(rows))

    def figures(self, keys: Sequence[Key]) -> dict[str, Estimates]:
        """Each figure that can be given in these slices, by its name in a result."""
        sums = self.tables.of(keys)
        found = {"accuracy": share(sums, *self._accuracy_forms(sums, keys))}
        if self.positive is None or ("class_name" in keys[0] and not self.scores):
            return found
        rows, selected, positives, hits = _confusion(sums)
        if "class_name" not in keys[0]:
            found["selection_rate"] = share(sums, selected, rows)
            found["true_positive_rate"] = share(sums, hits, positives)
            found["false_positive_rate"] = share(sums, selected - hits, rows - positives)
            found["precision"] = share(sums, hits, selected)
            found["base_rate"] = share(sums, positives, rows)
            found["lift"] = quotient(found["precision"], found["base_rate"])
        if self.scores is None:
            return found
        is_positive = self._is_positive(keys)
        observed = share(sums, np.where(is_positive[:, None], positives, rows - positives), rows)
        return found | self.scores.figures(keys, observed, is_positive)

    def collapsed(self) -> str | None:
        """The class that the model may well predict for every row. Its gaps would then be no virtue."""
        if not self.classes:
            return None
        keys = [{"class_name": name} for name in self.classes]
        sizes, accuracy = self.sizes(keys)[0].clip(0), self.figures(keys)["accuracy"]
        top = int((sizes * accuracy.values).argmax())
        is_other = np.arange(len(keys)) != top
        low, high = accuracy.limits(_COLLAPSE_TAIL)
        elsewhere = sizes @ np.where(is_other, accuracy.values, 1 - accuracy.values)
        may_be = high[top] > 0.995 and (low[is_other] < 0.005).all() and elsewhere < 0.05 * sizes.sum()
        return self.classes[top] if may_be else None

    def _is_positive(self, keys: Sequence[Key]) -> np.ndarray:
        positive = self.classes[self.positive or 0]
        return np.array([key.get("class_name", positive) == positive for key in keys])

    def _accuracy_forms(self, sums: Sums, keys: Sequence[Key]) -> tuple[np.ndarray, np.ndarray]:
        """The right rows of each slice, and all of them. Two classes are no axis, but follow from the sums."""
        if "class_name" not in keys[0] or len(self.classes) != 2:
            return sums.form("right"), sums.form(ROWS)
        rows, _, positives, hits = _confusion(sums)
        is_positive = self._is_positive(keys)[:, None]
        right = np.where(is_positive, hits, sums.form("right") - hits)
        return right, np.where(is_positive, positives, rows - positives)


def _confusion(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The forms for all rows, the selected ones, the positive ones, and those that are both."""
    rows, selected, positives = map(sums.form, (ROWS, "selected", "positive"))
    agreed = sums.form("agreed" if "agreed" in sums.names else "right")
    return rows, selected, positives, (agreed + selected + positives - rows) / 2


def ask_classes(
    examples: Examples, positive: int | None, axes: Mapping[Any, Axis], rows: int, ledger: Ledger, budget: float
) -> Classes:
    """Spend this share of the ledger's `budget` on a table of records. `rows` is their noisy number."""
    classes = examples.classes if examples.task.has_classes else []
    if len(classes) > 2:
        axes = {CLASS: class_axis(examples.label, classes, rows), **axes}
    needs, scores = table_needs(axes, rows, _BEARABLE_NEED), None
    if len(classes) == 2 and examples.scores is not None and rows * ledger.budget.mu * budget**0.5 > _LEAST_SCORED:
        assert positive is not None
        probability, happened = examples.scores[:, positive].astype(float), examples.label == positive
        first = budget * ledger.share_for(rows * budget**0.5 / 60, 1, least=0.005, most=0.03)
        bins = ask_bins(probability, ledger.query("report: spread of the scores", first))
        need = _RARE_SCORES_NEED if bins.is_rare else _SCORES_NEED
        second = (budget - first) * need / (need + sum(needs.values()))
        scores = ask_scores(probability, happened, bins, axes, rows, ledger, second)
        budget -= first + second
    terms = _terms(examples, positive)

    def measure(query: Query, titles: Titles) -> Sums:
        return noisy_sums(query, *cells_of(axes, titles, len(examples)), terms)

    tables = Tables.ask(axes, shares_of(needs, budget), ledger, "outcomes", measure)
    return Classes(tables, classes, positive, scores, examples.scores is not None)


def _terms(examples: Examples, positive: int | None) -> dict[str, Term]:
    right = 1 - examples.errors
    if positive is None:
        return {"right": Term(right, 0.58)}
    is_selected, is_positive = examples.prediction == positive, examples.label == positive
    if len(examples.classes) == 2:
        return {"right": Term(right, 0.42), "selected": Term(is_selected, 0.19), "positive": Term(is_positive, 0.1)}
    return {
        "right": Term(right, 0.35),
        "agreed": Term(is_selected == is_positive, 0.13),
        "selected": Term(is_selected, 0.15),
        "positive": Term(is_positive, 0.1),
    }
