"""Handing one model's weights to another."""

from typing import NamedTuple

from torch import Tensor

from dpaudit.models.classifier import Classifier, last_layer


class Donor(NamedTuple):
    """A model's weights and classes. Unlike a user's own class, these can be sent to any worker."""

    weights: dict[str, Tensor]
    classes: list[str]

    @classmethod
    def of(cls, model: Classifier) -> "Donor":
        """What `model` has to give."""
        return cls({key: value.cpu() for key, value in model.net.state_dict().items()}, model.spec.layout.classes)

    def give_to(self, model: Classifier) -> None:
        """If the donor learnt other classes, the last layer keeps its own fresh weights."""
        weights = dict(self.weights)
        if self.classes != model.spec.layout.classes:
            head = last_layer(model.net)
            head_name = next(name for name, layer in model.net.named_modules() if layer is head)
            own = model.net.state_dict()
            weights |= {key: value for key, value in own.items() if key.rpartition(".")[0] == head_name}
        model.net.load_state_dict(weights)
