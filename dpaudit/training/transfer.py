"""Starting a model from another one's weights."""

from dpaudit.models.classifier import Classifier


def take_weights(model: Classifier, donor: Classifier) -> None:
    """Copy the donor's weights. If it learnt other classes, the last layer keeps its own fresh ones."""
    weights = donor.net.state_dict()
    if donor.spec.layout.classes != model.spec.layout.classes:
        own = model.net.state_dict()
        head = [name for name, _ in model.net.named_parameters()][-1].rpartition(".")[0]
        weights |= {key: value for key, value in own.items() if key.rpartition(".")[0] == head}
    model.net.load_state_dict(weights)
