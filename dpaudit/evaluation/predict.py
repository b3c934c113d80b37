"""Running a model over rows."""

import numpy as np
import torch

from dpaudit.data.dataset import Rows
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.models.classifier import Classifier
from dpaudit.models.probing import set_eval
from dpaudit.training.engines.choice import choose_chunk
from dpaudit.training.inputs import Inputs


@torch.no_grad()
def predict(model: Classifier, rows: Rows, device: torch.device) -> Examples:
    """Score every row in evaluation mode."""
    set_eval(model.to(device))
    network, inputs = model.trainable(), Inputs(model, rows, device)
    chunk = choose_chunk(network, inputs.sample()[0])
    owners = model.heads.rows_of(rows.users) if model.heads else None
    parts = []
    for start in range(0, len(rows), chunk):
        indices = np.arange(start, min(start + chunk, len(rows)))
        scores = network(inputs.get(indices)[0]).cpu()
        if model.heads and owners is not None:
            scores = model.heads.apply_to(scores[:, None], model.heads.weights[owners[indices]])[:, 0]
        logits = scores.double().numpy()
        if not np.isfinite(logits).all():
            row = start + int(np.isfinite(logits).all(1).argmin())
            raise InputError(f"The model returns NaN or infinity for row {row}. Check its weights and input scale.")
        parts.append(Examples.from_logits(logits, Rows(logits, rows.y[indices]), model.spec.layout.classes))
    return Examples.join(parts, rows)


@torch.no_grad()
def probabilities(model: Classifier, rows: Rows, device: torch.device) -> np.ndarray:
    set_eval(model.to(device))
    network, inputs = model.trainable(), Inputs(model, rows, device)
    chunks = np.array_split(np.arange(len(rows)), -(-len(rows) // 256))
    return torch.cat([network(inputs.get(chunk)[0]).float().softmax(1).cpu() for chunk in chunks]).numpy()
