"""How much of a slice's gradient survives clipping."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from dpaudit.audits.fnr.features import Vectors
from dpaudit.training.devices import torch_seeded
from dpaudit.training.engines.base import Unsupported, attach_gradient
from dpaudit.training.engines.check import verify
from dpaudit.training.engines.choice import ENGINES, choose_chunk
from dpaudit.training.inputs import Inputs

Lengths = Callable[[np.ndarray], np.ndarray]  # From row indices to the norms of their gradients.


def input_lengths(vectors: Vectors) -> Lengths:
    """While a record is still misclassified, its gradient is about as long as its input."""
    return lambda rows: np.linalg.norm(vectors(rows), axis=1)


def gradient_lengths(inputs: Inputs) -> Lengths | None:
    """Measured on the model, or None if no engine can do that."""
    if inputs.model.spec.personal:
        return None
    x, y = inputs.sample()
    for name, make_engine in ENGINES.items():
        try:
            network = copy.deepcopy(inputs.model.trainable()).train(name == "opacus" or _has_fused_layers(inputs))
            with torch_seeded(0):
                verify(make_engine, network, x, y)
        except (Unsupported, RuntimeError, NotImplementedError):
            continue
        chunk = choose_chunk(network, x, holds_gradients=name != "fast")
        attach_gradient(network)
        engine = make_engine(network)
        break
    else:
        return None

    def lengths(rows: np.ndarray) -> np.ndarray:
        with torch_seeded(0), torch.enable_grad():
            parts = [engine.add(*inputs.get(rows[i : i + chunk]), torch.zeros_like) for i in range(0, len(rows), chunk)]
        return torch.cat(parts).cpu().numpy()

    return lengths


def _has_fused_layers(inputs: Inputs) -> bool:
    """In evaluation mode, torch's transformers compute without calling their own layers."""
    return any(isinstance(layer, torch.nn.TransformerEncoderLayer) for layer in inputs.model.modules())


def clip_factor(lengths: np.ndarray, clip: float) -> float:
    """The mean factor by which clipping scales these gradients."""
    return 1.0 if clip == np.inf else float(np.mean(clip / np.maximum(lengths.astype(float), clip)))
