"""The stages of --strength strong: torchattacks' APGD, FAB and Square, each on the records still standing.

Each attack's single run is called directly. Their public calls reseed torch, and drop rows on the way, which
would separate a table's numbers from its categories.
"""

from collections.abc import Callable
from typing import Any

import torch
import torchattacks
from torch import Tensor, nn

from dpaudit.attacks.search import Search

ITERATIONS = 100
TARGETS = 9  # The nearest other classes, as in AutoAttack.
FAB_TARGETS = 2
QUERIES = 2000
_NORMS = {"linf": "Linf", "l2": "L2"}


class _View(nn.Module):
    """The model, as an attack on some rows of a search sees it."""

    def __init__(self, search: Search, rows: Tensor, may_stray: bool = False) -> None:
        super().__init__()
        object.__setattr__(self, "search", search)
        self.rows, self.may_stray = rows, may_stray
        self.anchor = nn.Parameter(search.start.new_zeros(1))  # torchattacks takes its device from a parameter.

    def forward(self, unit: Tensor) -> Tensor:
        search: Any = self.search
        # The zero keeps a graph alive even if the model has no gradient.
        return search.logits(unit, self.rows, self.may_stray) + 0 * unit[:, :1, 0, 0]


def _on_survivors(search: Search, run: Callable[[Tensor, dict[str, Any]], None]) -> None:
    rows = (~search.broken).nonzero()[:, 0]
    if len(rows):
        threat = search.threat
        run(rows, {"norm": _NORMS[threat.norm], "eps": threat.box.unit_radius(threat.radius)})


def _classes(search: Search) -> int:
    return len(search.model.spec.layout.classes)


def apgd(search: Search, steps: int, stop_early: bool) -> None:
    """PGD with a step size that adapts."""

    def run(rows: Tensor, options: dict[str, Any]) -> None:
        attack = torchattacks.APGD(_View(search, rows), steps=ITERATIONS, **options)
        attack.attack_single_run(search.start[rows], search.y[rows])

    _on_survivors(search, run)


def targeted_apgd(search: Search, steps: int, stop_early: bool) -> None:
    """The same, toward each of the nearest other classes in turn."""

    def run(rows: Tensor, options: dict[str, Any]) -> None:
        attack = torchattacks.APGDT(_View(search, rows), steps=ITERATIONS, n_classes=_classes(search), **options)
        attack.target_class = rank
        if _classes(search) < 4:  # Its own loss is scaled by the third and fourth logits.
            attack.dlr_loss_targeted = _difference
        attack.attack_single_run(search.start[rows], search.y[rows])

    for rank in range(2, min(_classes(search), TARGETS + 1) + 1):  # noqa: B007
        _on_survivors(search, run)


def _difference(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None]))[:, 0]


def fab(search: Search, steps: int, stop_early: bool) -> None:
    """A search for the nearest decision boundary."""

    def run(rows: Tensor, options: dict[str, Any]) -> None:
        # FAB looks for the nearest boundary, wherever it is, so its points must be checked against the radius.
        with torch.no_grad():
            rows = rows[search.logits(search.start[rows], rows).argmax(1) == search.y[rows]]
        if len(rows):
            view = _View(search, rows, may_stray=True)
            attack = torchattacks.FAB(
                view, steps=ITERATIONS, multi_targeted=True, n_classes=_classes(search), **options
            )
            attack.target_class = rank
            attack._get_predicted_label = _labels_for(view, search.start[rows], search.y[rows])
            attack.attack_single_run_targeted(search.start[rows], search.y[rows])

    for rank in range(2, min(_classes(search), FAB_TARGETS + 1) + 1):  # noqa: B007
        _on_survivors(search, run)


def _labels_for(view: _View, start: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """FAB drops rows that it finds misclassified at the start, which a random model could make it do."""
    return torch.no_grad()(lambda unit: y if torch.equal(unit, start) else view(unit).argmax(1))


def square(search: Search, steps: int, stop_early: bool) -> None:
    """A black-box search, which masked gradients cannot mislead."""
    shape = search.start.shape[1:]
    size = shape.numel()
    # Square draws windows on a picture, so a flat record is laid out as one, with unused pixels after it.
    side = max(5, int((size - 1) ** 0.5) + 1) if min(shape[1:]) < 5 else 0

    def margins(picture: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        unit = picture.flatten(1)[:, :size].reshape(-1, *shape) if side else picture
        logits = search.logits(unit, rows, may_stray=search.threat.norm == "l2")
        own = logits.gather(1, search.y[rows, None])[:, 0]
        margin = own - logits.scatter(1, search.y[rows, None], -torch.inf).amax(1)
        return margin.clone(), margin

    def run(rows: Tensor, options: dict[str, Any]) -> None:
        start = search.start[rows]
        if side:
            start = nn.functional.pad(start.flatten(1), (0, side * side - size), value=0.5).view(-1, 1, side, side)
        # Its first windows must fit inside a picture that may not be square.
        largest = 0.8 * (min(start.shape[2:]) - 1) ** 2 / (start.shape[2] * start.shape[3])
        attack = torchattacks.Square(_View(search, rows), n_queries=QUERIES, p_init=largest, **options)
        attack.margin_and_loss = margins  # Given row numbers in place of labels, it tells us which rows remain.
        attack.init_hyperparam(start)
        attack.attack_single_run(start, rows)

    _on_survivors(search, run)


STRONG_STAGES = {"apgd": apgd, "apgd-targeted": targeted_apgd, "fab": fab, "square": square}
