"""Finding the scores among what a network returns, and telling logits from probabilities."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from dpaudit import notices
from dpaudit.errors import InputError, ModelError, listing, suggest
from dpaudit.models.calling import Caller, tensors_in


def find_logits(output: Any, records: int, classes: int, asked: str | None) -> str | None:
    """The name of the scores in `output`, or None if it is itself a tensor. If that is unclear, it asks."""
    found = dict(tensors_in(output))
    usable = {name: each.reshape(records, -1) for name, each in found.items() if _is_scores(each, records)}
    if not usable:
        what = ", ".join(f"{str(each.dtype)[6:]} of shape {tuple(each.shape)}" for each in found.values())
        raise ModelError(
            f"For {records} records the model returns {what or type(output).__name__}, and not one row of scores "
            "for each record. It must return logits or probabilities."
        )
    if isinstance(output, Tensor):
        return None
    if asked is not None:
        if asked not in usable:
            raise InputError(f"--logits names {asked!r}, which holds no scores. {suggest(asked, usable)}")
        return asked
    if "logits" in usable or len(usable) == 1:
        return "logits" if "logits" in usable else next(iter(usable))
    fitting = [name for name, each in usable.items() if max(2, each.shape[1]) == classes]
    fitting = [name for name in fitting if not any(_follows_from(usable[name], usable[other]) for other in fitting)]
    if len(fitting) != 1:
        widths = [f"{name} ({each.shape[1]} wide)" for name, each in usable.items()]
        raise InputError(f"The model returns {listing(widths)}, for {classes} classes. Name its scores with --logits.")
    notices.warn("logits-found", name=fitting[0])
    return fitting[0]


def _is_scores(tensor: Tensor, records: int) -> bool:
    has_rows = len(tensor) == records if tensor.ndim else records == 1
    return tensor.is_floating_point() and has_rows and sum(size > 1 for size in tensor.shape[1:]) <= 1


def _follows_from(scores: Tensor, logits: Tensor) -> bool:
    """Whether `scores` are merely the probabilities of `logits`."""
    probabilities = logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()
    return scores is not logits and scores.shape == logits.shape and torch.allclose(scores, probabilities, atol=1e-6)


def are_probabilities(caller: Caller, prepared: Tensor) -> bool:
    """Whether the scores are probabilities, of every class or of the positive one."""
    scores = caller(prepared)
    if scores.shape[1] > 1:
        return bool(scores.min() >= 0 and ((scores.sum(1) - 1).abs() < 1e-3).all())
    if scores.min() < 0 or scores.max() > 1:
        return False
    # One logit can lie in [0, 1] by chance. Only a probability stays there however far the inputs go.
    with contextlib.suppress(Exception):
        noise = torch.randn(prepared.shape, generator=torch.Generator().manual_seed(0)).to(prepared)
        scores = torch.cat([caller(far) for far in (100 * prepared, -100 * prepared, 1000 * noise)])
        return not bool((scores < 0).any() or (scores > 1).any())
    return _stays_within_under_huge_weights(caller, prepared)


def _stays_within_under_huge_weights(caller: Caller, prepared: Tensor) -> bool:
    """Ids cannot be made huge, so the weights are."""
    huge = {name: -9 * each.detach() for name, each in caller.named_parameters()}
    scores = torch.func.functional_call(caller, huge, prepared)
    return not bool((scores < 0).any() or (scores > 1).any())
