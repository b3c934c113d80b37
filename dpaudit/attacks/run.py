"""Attacking rows at several radii, and verifying what the attacks claim."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from dpaudit import progress
from dpaudit.attacks.box import box_for
from dpaudit.attacks.pgd import cross_entropy_pass, margin_pass
from dpaudit.attacks.search import Search, Threat
from dpaudit.attacks.stems import fast_stems
from dpaudit.attacks.strong import STRONG_STAGES
from dpaudit.config import Settings
from dpaudit.data.dataset import Rows
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.models.classifier import Classifier
from dpaudit.models.probing import set_eval
from dpaudit.training.devices import find_device, torch_seeded
from dpaudit.training.engines.choice import choose_chunk

Stage = Callable[[Search, int, bool], None]
PGD_STAGES: dict[str, Stage] = {"pgd": cross_entropy_pass, "margin": margin_pass}


@dataclass(frozen=True)
class Attacked:
    radius: float
    examples: Examples
    broken_by: dict[str, int]  # The records that each stage was the first to break.
    masking: str | None  # Why the gradients look masked, if they do.


def attack_rows(
    model: Classifier, rows: Rows, clean: Examples, radii: list[float], settings: Settings
) -> list[Attacked]:
    """The worst case found for each record at each radius, from the smallest up.

    What breaks a record at one radius also does at the next, so accuracy never rises.
    """
    if model.spec.personal:
        raise InputError("Models with personal heads cannot be attacked: there is one model for each user.")
    device = find_device(settings.device)
    stages = PGD_STAGES | (STRONG_STAGES if settings.strength == "strong" else {})
    set_eval(model.to(device))
    box = box_for(model.spec.layout, rows.x, max(radii), device)
    sample = _floats(rows.x[:4], device)
    chunk = 32 if model.is_costly_to_prepare else choose_chunk(model.trainable(), model.prepare(sample))
    with torch.no_grad():
        is_random = not torch.allclose(model(sample), model(sample), rtol=1e-4, atol=1e-6)
    results, worst = [], clean
    for radius in sorted(radii):
        broken_by, flat = {}, np.zeros(len(rows), bool)
        for name, stage in stages.items() if radius else ():
            # Only the first stage looks for the highest loss; the others need just the survivors.
            everyone = name == "pgd" and not settings.accuracy_only
            targets = np.arange(len(rows)) if everyone else np.flatnonzero(worst.correct)
            before = int(worst.correct.sum())
            worst = replace(worst, **{key: getattr(worst, key).copy() for key in ("prediction", "loss", "margin")})
            title = f"Attacking at {radius:.4g} ({name})"
            with torch_seeded(settings.audit_seed % 2**63), progress.task(title, len(targets)) as update:
                for start in range(0, len(targets), chunk):
                    part = targets[start : start + chunk]
                    y = torch.from_numpy(rows.y[part]).to(device)
                    search = Search(model, Threat(box, settings.norm, radius), _floats(rows.x[part], device), y)
                    with fast_stems(model):
                        stage(search, settings.attack_steps, not everyone)
                    _keep_worst(worst, part, search, settings.accuracy_only)
                    flat[part] |= search.flat.cpu().numpy()
                    update(start + len(part), "")
            broken_by[name] = before - int(worst.correct.sum())
        masking = _masking(is_random, flat[worst.correct], broken_by.get("square", 0), len(rows)) if radius else None
        shown = replace(worst, loss=None, margin=None) if settings.accuracy_only else worst
        results.append(Attacked(radius, shown, broken_by, masking))
    return results


def _floats(x: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.tensor(x, device=device)
    return tensor.float().div_(255) if tensor.dtype == torch.uint8 else tensor


@torch.no_grad()
def _keep_worst(worst: Examples, part: np.ndarray, search: Search, broken_only: bool) -> None:
    """Check the attack's points against the threat, score them afresh, and keep each record's worst."""
    chosen = search.broken if broken_only else torch.ones_like(search.broken)
    if not chosen.any():
        return
    points, threat, part = search.worst_points()[chosen], search.threat, part[chosen.cpu().numpy()]
    if not threat.box.allows(points, search.x[chosen], threat.norm, threat.radius).all():
        raise RuntimeError("An attack left its radius or the input bounds, so its result cannot be trusted")
    logits = search.model(points).double().cpu().numpy()
    found = Examples.from_logits(logits, Rows(logits, worst.label[part]), worst.classes)
    assert worst.loss is not None and worst.margin is not None and found.loss is not None and found.margin is not None
    worst.prediction[part] = np.where(worst.correct[part], found.prediction, worst.prediction[part])
    worst.loss[part] = np.fmax(worst.loss[part], found.loss)
    worst.margin[part] = np.fmin(worst.margin[part], found.margin)


def _masking(is_random: bool, flat_survivors: np.ndarray, black_box: int, rows: int) -> str | None:
    if is_random:
        return "the model's output is random"
    if flat_survivors.sum() > 0.01 * rows:
        return f"{flat_survivors.sum():,} of the {len(flat_survivors):,} surviving records have no gradient"
    if black_box > max(2, 0.02 * rows):
        return f"a black-box attack broke {black_box:,} records that every gradient attack missed"
    return None
