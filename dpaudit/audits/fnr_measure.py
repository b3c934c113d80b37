"""Computing feature-to-noise ratios, for a trained model or before training."""

import numpy as np
import torch

from dpaudit import progress
from dpaudit.audits.features import Rivals, Summary, Vectors, distance, summarise
from dpaudit.audits.fnr import Fnr, FnrResult, Signal
from dpaudit.audits.subject import Subject
from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.models.classifier import Classifier
from dpaudit.training.building import new_model
from dpaudit.training.devices import find_device
from dpaudit.training.inputs import Inputs
from dpaudit.training.recipe import DEFAULT_CLIP
from dpaudit.training.run import plan_run


def fnr_before_training(dataset: Dataset, settings: Settings) -> FnrResult:
    """The ratios that `train` with these settings would meet."""
    warnings: list[str] = []
    model = new_model(dataset, settings.replace(seed=settings.audit_seed), warnings)
    recipe, _, privacy = plan_run(model, dataset, settings, warnings)
    subject = Subject("not trained yet", model, dataset, privacy, settings, recipe, warnings)
    return FnrResult(**measure_fnr(subject, what_if=False).fields(), **subject.common())


def measure_fnr(subject: Subject, what_if: bool = True) -> Fnr:
    rows = subject.dataset.train
    if not len(rows):
        rows = subject.dataset.test
        subject.warnings.append("The training rows are not at hand, so features and shares come from the test rows.")
    z, clip, batch_size = _noise(subject, what_if)
    return ratios(subject.model, rows, z, clip, batch_size, find_device(subject.settings.device), subject.warnings)


def _noise(subject: Subject, what_if: bool) -> tuple[float, float, float]:
    """The noise multiplier, clip norm and expected batch size: as stated, or else as recorded."""
    privacy, settings, records = subject.privacy, subject.settings, len(subject.dataset.train)
    recorded = privacy.batch_size or (subject.recipe.batch_size if subject.recipe else None)
    if recorded is None and privacy.sample_rate and records:
        recorded = privacy.sample_rate * records
    known = (
        privacy.noise_multiplier,
        privacy.max_grad_norm or (DEFAULT_CLIP if privacy.is_non_private else None),
        recorded,
    )
    stated = (settings.sigma, settings.clip, settings.batch_size) if what_if else (None, None, None)
    z, clip, batch_size = (old if new is None else new for old, new in zip(known, stated, strict=True))
    if z == 0:
        return 0.0, np.inf, 1.0
    if z is None or clip is None or batch_size is None:
        flags = [
            f
            for f, value in zip(("--sigma", "--clip", "--batch-size"), (z, clip, batch_size), strict=True)
            if not value
        ]
        raise InputError(f"The noise in this model's training is not fully known. State {' and '.join(flags)}.")
    if any(old is not None and not np.isclose(old, new) for old, new in zip(known, (z, clip, batch_size), strict=True)):
        subject.warnings.append(
            "These ratios are for the options given, which differ from those of the model's training."
        )
    return z, clip, batch_size


def ratios(
    model: Classifier,
    rows: Rows,
    z: float,
    clip: float,
    batch_size: float,
    device: torch.device,
    warnings: list[str],
) -> Fnr:
    layout = model.spec.layout
    inputs = Inputs(model.to(device), rows, device)
    is_patches = layout.kind == "patches"
    sigma_n = z * clip / batch_size if z else 0.0

    def vectors(indices: np.ndarray) -> np.ndarray:
        x = inputs.get(indices)[0].float()
        # A record's patches come in random order, but their sum is always feature plus noise.
        return (x.reshape(len(x), *layout.shape).sum(1) if is_patches else x.reshape(len(x), -1)).cpu().numpy()

    partitions = Partitions.of(rows.y, layout.classes, rows.groups)
    warnings += [warning for warning in partitions.warnings if warning.startswith("Class")]
    members = _members(partitions.classes)
    classes = {label: summarise(vectors, each) for label, each in enumerate(members) if len(each) > 1}
    rivals = None if is_patches else Rivals(classes)

    def signals(partition: Partition) -> list[Signal]:
        found = []
        with progress.task("Measuring features", len(partition.keys)) as update:
            for key, each in zip(partition.keys, _members(partition), strict=True):
                own = None
                if len(each) > 1:
                    own = summarise(vectors, each) if "group" in key else classes[rows.y[each[0]]]
                rival = rivals.nearest(own, rows.y[each[0]]) if rivals and own else None
                own = own if rival or is_patches else None
                found.append(_signal(key, len(each), len(rows), own, rival, vectors, sigma_n, clip))
                update(len(found), "")
        return found

    def weakest_first(found: list[Signal]) -> list[Signal]:
        return sorted(
            found,
            key=lambda s: (s.feature_norm is None, s.effective_fnr or 0, s.share * (s.feature_norm or 0)),
        )

    return Fnr(
        sigma_n=sigma_n,
        noise_multiplier=z,
        feature="the mean of the patches' sum" if is_patches else "the distance to the nearest other class's mean",
        by_class=weakest_first(signals(partitions.classes)),
        by_cell=weakest_first([signal for cells in partitions.cells.values() for signal in signals(cells)]),
    )


def _members(partition: Partition) -> list[np.ndarray]:
    return np.split(np.argsort(partition.codes, kind="stable"), np.cumsum(partition.count())[:-1])


def _signal(
    key: dict,
    n: int,
    total: int,
    own: Summary | None,
    rival: Summary | None,
    vectors: Vectors,
    sigma_n: float,
    clip: float,
) -> Signal:
    fields = key | {"n": n, "share": n / total}
    fields |= dict.fromkeys(("feature_norm", "fnr", "ci", "clip_factor", "effective_fnr"))
    if own is None:
        return Signal(**fields, reason="too few training rows to estimate a feature")
    norm, (low, high) = distance(vectors, own, rival)
    # While a record is still misclassified, its gradient is about as long as its input.
    lengths = np.linalg.norm(vectors(own.sample), axis=1).astype(float)
    factor = np.minimum(lengths, clip).sum() / lengths.sum() if lengths.any() else 1.0
    fields |= {"feature_norm": norm, "clip_factor": factor}
    if not sigma_n:
        return Signal(**fields, reason="there is no noise without privacy; state --sigma to ask what if")
    fnr = norm / sigma_n
    return Signal(
        **fields | {"fnr": fnr, "ci": (low / sigma_n, high / sigma_n), "effective_fnr": n / total * factor * fnr}
    )
