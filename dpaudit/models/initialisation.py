"""Named ways to draw a network's first weights."""

import math

from torch import nn

from dpaudit.privacy.initial_kl import layer_variance


def initialise(net: nn.Module, scheme: str) -> None:
    """Draw every linear and convolutional weight from a centred normal, and zero the biases."""
    layers = [m for m in net.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for layer in layers:
        area = math.prod(layer.weight.shape[2:])
        variance = layer_variance(scheme, layer.weight.shape[1] * area, len(layer.weight) * area, layer is layers[-1])
        nn.init.normal_(layer.weight, std=math.sqrt(variance))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
