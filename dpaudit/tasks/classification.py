"""Classification: each row is of one class. `y` is its index, and a model gives one logit for each class."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from dpaudit.config.run import DataConfig
from dpaudit.data.dataset import Layout, Part
from dpaudit.data.names import MISSING, Column, tidy
from dpaudit.data.table import Table
from dpaudit.errors import InputError
from dpaudit.notices import Notice
from dpaudit.stats import share_below
from dpaudit.tasks import classes
from dpaudit.tasks.base import Labelled, Labels, Predicted, Scored, Task, one_for_each_row
from dpaudit.tasks.metric import AMOUNT, Bin, Figure, Metrics, Rate, Records, binned

if TYPE_CHECKING:
    from torch import Tensor

CALIBRATION_BINS = 10
_NONE_SELECTED, _NO_LIFT = "no row is predicted positive", "no row is positive, or none is predicted so"
_ONE_CLASS = "its rows are all of one class"

METRICS = Metrics()


@METRICS.rate("accuracy", better="higher")
def accuracy(records: Records) -> Rate:
    """The share of labels that the model gets right."""
    is_right = records.prediction == records.label
    return Rate(is_right if is_right.ndim == 1 else is_right.mean(1))


@METRICS.rate("selected", better=None, needs="positive")
def selection_rate(records: Records) -> Rate:
    """The share of rows that are predicted positive."""
    return Rate(records.prediction == records.positive)


@METRICS.rate("true pos.", better=None, needs="positive", lacking="no positive test rows")
def true_positive_rate(records: Records) -> Rate:
    """The share of positive rows that are predicted positive."""
    return Rate(records.prediction == records.positive, counted=records.label == records.positive)


@METRICS.rate("false pos.", better=None, needs="positive", lacking="no negative test rows")
def false_positive_rate(records: Records) -> Rate:
    """The share of negative rows that are predicted positive."""
    return Rate(records.prediction == records.positive, counted=records.label != records.positive)


@METRICS.figure("precision", better="higher", least=0, most=1, needs="positive", lacking=_NONE_SELECTED)
def precision(records: Records) -> Figure | None:
    """The share of the rows predicted positive that are."""
    is_selected, is_positive = records.prediction == records.positive, records.label == records.positive
    selected = int(is_selected.sum())
    if not selected:
        return None
    share = float(is_positive[is_selected].mean())
    return Figure(share, is_selected * (is_positive - share) / selected, selected)


@METRICS.figure("lift", better="higher", unit=AMOUNT, least=0, needs="positive", lacking=_NO_LIFT)
def lift(records: Records) -> Figure | None:
    """How many times as often a row that is predicted positive is so, as any row is."""
    share, base = precision(records), Figure.mean_of(records.label == records.positive)
    if share is None or not base.value:
        return None
    value = share.value / base.value
    influence = (share.influence - value * base.influence) / base.value
    return Figure(value, influence, share.units, least_error=1 / (share.units + 1) / base.value)


@METRICS.figure("AUC", better="higher", least=0, most=1, needs="scores", needs_classes=True, lacking=_ONE_CLASS)
def auc(records: Records) -> Figure | None:
    """How well the probabilities rank the rows. With more than two classes, the mean of each against the rest."""
    scores, label = records.scores, records.label
    counts = np.bincount(label, minlength=scores.shape[1])
    present = np.flatnonzero(counts)
    if len(present) < 2:
        return None
    classes = [_event(records)] if scores.shape[1] == 2 else present.tolist()
    value, influence = 0.0, np.zeros(len(label))
    for index in classes:
        is_own = label == index
        own, others = scores[is_own, index], scores[~is_own, index]
        wins, losses = share_below(own, np.sort(others)), 1 - share_below(others, np.sort(own))
        value += wins.mean()
        influence[is_own] += (wins - wins.mean()) / len(own)
        influence[~is_own] += (losses - wins.mean()) / len(others)
    units = counts[present].min() * len(classes)
    return Figure(value / len(classes), influence / len(classes), int(units))


@METRICS.figure("Brier score", heading="Brier", better="lower", least=0, most=2, needs="scores")
def brier(records: Records) -> Figure:
    """The mean squared error of the probabilities. Of two classes, only one counts."""
    scores = records.scores
    own = scores[np.arange(len(scores)), records.label].astype(float)
    if scores.shape[1] == 2:
        return Figure.mean_of((1 - own) ** 2)
    return Figure.mean_of(np.square(scores).sum(1, dtype=float) - 2 * own + 1)


@METRICS.figure(
    "calibration error",
    heading="Calib.",
    better="lower",
    least=0,
    most=1,
    needs="scores",
    needs_classes=True,
    lacking=_ONE_CLASS,
)
def calibration_error(records: Records) -> Figure:
    """The mean distance of the reliability curve from the diagonal: of the positive class, or of the predicted one."""
    bins, probability, happened = _forecasts(records)
    residuals = happened - probability
    excess = np.bincount(bins, residuals, CALIBRATION_BINS)
    # In a calibrated bin the excess is noise, whose size still adds up.
    noise = np.sqrt(np.bincount(bins, np.maximum(residuals**2, probability * (1 - probability)), CALIBRATION_BINS))
    bias = math.sqrt(2 / math.pi) * noise.sum() / len(bins)
    return Figure.mean_of(np.sign(excess)[bins] * residuals, bias)


def _event(records: Records) -> int:
    """Of two classes with scores, the one that they forecast. A positive class may be one that is only predicted."""
    return min(records.positive, 1)


def _forecasts(records: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's bin, its probability, and whether its event came about."""
    scores = records.scores
    event = _event(records) if scores.shape[1] == 2 else scores.argmax(1)
    probability = scores[np.arange(len(scores)), event].astype(float)
    return calibration_bins(probability), probability, records.label == event


def calibration_bins(probability: np.ndarray) -> np.ndarray:
    """Each probability's bin. The bins are of equal width."""
    return np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], probability)


class Classification(Task):
    """The default task."""

    name = "classification"
    metrics = METRICS
    has_classes = True

    def labelled_rows(self, table: Table, headers: list[str], spec: DataConfig) -> Labelled:
        labelled, labels = classes.labelled_rows(table, headers[0], spec)
        return Labelled(labelled, labels, classes.unclear_label(table.columns[headers[0]], labels, headers[0]))

    def labels_of_array(self, y: np.ndarray, name: str) -> tuple[Column, Column]:
        written = one_for_each_row(classes.class_indices(y), name)
        labels = tidy(written, "y", True, keep_dashes=True)
        if MISSING in labels.names:
            raise InputError(f"In {name}, some labels are missing. Remove those rows.")
        count = len(labels.names)
        if count > classes.MAX_CLASSES or (y.dtype.kind == "f" and count > 20 and (y % 1).any()):
            raise InputError(
                f"In {name}, y has {count:,} distinct values, so it does not hold classes. "
                "For an amount, pass --task regression."
            )
        return labels, written

    def fit(self, labels: Labels) -> tuple[dict[str, Any], list[Notice]]:
        names, caveats = classes.classes_of(*labels)
        if labels.survey is None or classes.declared_classes(labels.spec):
            return {"classes": names}, caveats
        return {"classes": names, "has_learnt_classes": True}, caveats

    def encode(self, part: Part, layout: Layout, spec: DataConfig, name: str) -> np.ndarray:
        y = part.labels.match(layout.classes, spec.keep_case)
        return classes.labels_as_indices(part.labels, layout.classes, y, name) if (y < 0).any() else y

    def fits(self, layout: Layout) -> bool:
        return len(layout.classes) >= 2

    def strata(self, y: np.ndarray) -> list[np.ndarray]:
        return [y]

    def outputs(self, layout: Layout) -> int:
        return len(layout.classes)

    def loss(self, outputs: "Tensor", y: "Tensor", layout: Layout) -> "Tensor":
        from torch.nn import functional

        return functional.cross_entropy(outputs, y, reduction="none")

    def scored(self, outputs: np.ndarray, y: np.ndarray, layout: Layout) -> Scored:
        """The loss is computed so that it keeps its precision when it is tiny."""
        rows = np.arange(len(y))
        others = outputs.astype(float)
        own = others[rows, y]
        others[rows, y] = -np.inf
        loss = np.logaddexp(0, special.logsumexp(others, axis=1) - own)
        scores, decision = special.softmax(outputs, axis=1).astype(np.float32), layout.decision
        if decision is None:
            return Scored(outputs.argmax(1), loss, scores)
        return Scored(self.decide(scores, decision.threshold, decision.positive), loss, scores)

    def predicted(self, prediction: np.ndarray, scores: Any, layout: Layout) -> Predicted:
        names = layout.classes
        answers = [names[index] for index in prediction]
        columns = {"prediction": answers} | {
            f"probability_{name}": each for name, each in zip(names, scores.T, strict=True)
        }
        return Predicted(
            answers, columns, {"classes": names, "counts": np.bincount(prediction, minlength=len(names)).tolist()}
        )

    def errors(self, label: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return (prediction != label).astype(float)

    def decide(self, scores: np.ndarray, threshold: float, positive: int) -> np.ndarray:
        return np.where(scores[:, positive] >= threshold, positive, 1 - positive)

    def curve(self, records: Records) -> list[Bin] | None:
        return binned(*_forecasts(records)) if records.scores.size else None
