"""Whether a baseline can show what privacy costs."""

import numpy as np

from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.metrics import clearly_worse, estimate, privacy_cost
from dpaudit.evaluation.partitions import Partition

_TELLING_MISTAKES = 10  # Two models can share a few mistakes by chance.


def is_outdone(baseline: Examples, private: Examples) -> bool:
    """A weighted loss gives up accuracy on purpose, for the mean over the classes. So that must be lower too."""
    classes = Partition(private.label, [{}] * len(private.classes))
    costs = estimate(privacy_cost(private.beside(baseline)), classes)
    return clearly_worse(baseline, private) and bool(costs.values[costs.n > 0].mean() < 0)


def less_accurate(name: str, baseline: Examples, private: Examples) -> str | None:
    """A baseline that is clearly worse than the private model cannot show what privacy costs."""
    if not is_outdone(baseline, private):
        return None
    return f"{name} is less accurate than the model ({baseline.accuracy:.1%} against {private.accuracy:.1%})"


def problem_of_given(baseline: Examples, private: Examples) -> str | None:
    """What is wrong with a baseline that the user gave, as far as its answers show."""
    if baseline.scores is not None and private.scores is not None:
        is_copy = np.allclose(baseline.scores, private.scores, rtol=0, atol=1e-3)
    else:
        is_copy = (~private.correct).sum() >= _TELLING_MISTAKES
    if is_copy and np.array_equal(baseline.prediction, private.prediction):
        return "the baseline gives the model's own answers"
    return less_accurate("the baseline", baseline, private)
