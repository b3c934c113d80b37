"""dpaudit's two model files.

A checkpoint is a dict that `torch.load(weights_only=True)` opens: `dpaudit` (a JSON header), `state_dict` and
`train_hashes`, plus `owned_hashes` with users, and `earlier_hashes` and `start` after fine-tuning. It can tell
whether a record was trained on, so it is as private as the data.

A release is a safetensors file whose header holds only the architecture, the
preprocessing, and the privacy of this and any earlier training.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from dpaudit import notices
from dpaudit.data.kinds import kind_of
from dpaudit.data.provenance import Provenance
from dpaudit.errors import InputError
from dpaudit.files import write_atomically
from dpaudit.models.backbones import fold_batch_norm
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, is_factory
from dpaudit.models.model_files import ModelFile, load_weights, open_model_file
from dpaudit.privacy.statement import Privacy
from dpaudit.training.devices import torch_seeded
from dpaudit.training.header import FORMAT_VERSION, EarlierStage, Header, Origin, read_header, software
from dpaudit.training.recipe import Recipe
from dpaudit.training.stages import Stage, with_earlier_stages


@dataclass(frozen=True)
class Stored:
    """What a checkpoint holds. A release has no recipe, provenance or public weights."""

    model: Classifier
    privacy: Privacy
    recipe: Recipe | None = None
    provenance: Provenance | None = None
    earlier: tuple[Stage, ...] = ()
    public_weights: Mapping[str, Tensor] | None = None  # The pre-trained weights that the run began from.

    def stages(self) -> list[Stage]:
        """Every training that these weights have been through."""
        privacy, source = self.privacy, self.provenance
        own = Stage(
            ledger=privacy.stages[-1].ledger if privacy.stages else privacy.ledger if privacy.history else None,
            hashes=source.train_hashes if source else None,
            duplicate_rate=source.duplicate_rate if source else 0.0,
            unit=privacy.unit,
            caveats=tuple(privacy.notices),
            user_column=privacy.user_column,
            owned_hashes=source.owned_hashes if source else None,
            composes=privacy.epsilon is None or privacy.history is not None,
        )
        return [*self.earlier, own]


def _weights(model: Classifier) -> dict[str, Tensor]:
    state = model.net.state_dict()
    return {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}


def _described(stage: Stage) -> EarlierStage:
    return EarlierStage(
        ledger=stage.ledger,
        duplicate_rate=stage.duplicate_rate,
        unit=stage.unit,
        caveats=stage.caveats,
        user_column=stage.user_column,
    )


def save_checkpoint(path: str | Path, stored: Stored) -> None:
    """Write everything, for the owner's eyes only."""
    header = Header(
        format_version=FORMAT_VERSION,
        model=stored.model.spec,
        privacy=stored.privacy,
        software=software(),
        recipe=stored.recipe,
        earlier=[_described(stage) for stage in stored.earlier],
    )
    content: dict[str, object] = {"state_dict": _weights(stored.model)}
    if source := stored.provenance:
        origin = Origin(
            options=source.spec,
            fingerprint=source.fingerprint,
            duplicate_rate=source.duplicate_rate,
            group_digests=source.group_digests,
            folder=str(Path(path).absolute().parent),
        )
        header = header.replace(origin=origin)
        content["train_hashes"] = torch.tensor(source.train_hashes)
        if source.owned_hashes is not None:
            content["owned_hashes"] = torch.tensor(source.owned_hashes)
    if stored.earlier:
        content["earlier_hashes"] = [_as_tensor(stage.hashes) for stage in stored.earlier]
    if stored.public_weights is not None:
        content["start"] = {key: value.cpu() for key, value in stored.public_weights.items()}
    buffer = io.BytesIO()
    torch.save({"dpaudit": header.model_dump_json(), **content}, buffer)
    write_atomically(path, buffer.getvalue(), private=True)


def _as_tensor(hashes: np.ndarray | None) -> Tensor | None:
    return None if hashes is None else torch.tensor(hashes)


def save_release(path: str | Path, stored: Stored) -> None:
    """Write what is fit to share."""
    spec = stored.model.spec
    if is_factory(spec.arch):
        spec = spec.replace(arch="custom")  # It may hold a path.
    spec = spec.replace(layout=kind_of(spec.layout).for_release(spec.layout))
    earlier = [_described(stage).replace(duplicate_rate=0.0) for stage in stored.earlier]
    header = Header(
        format_version=FORMAT_VERSION, model=spec, privacy=stored.privacy, software=software(), earlier=earlier
    )
    text = header.model_dump_json(exclude=None if earlier else {"earlier"})
    write_atomically(path, safetensors.torch.save(_weights(stored.model), {"dpaudit": text}))


def is_ours(file: ModelFile) -> bool:
    """Whether dpaudit wrote this file."""
    return "dpaudit" in file.extras


def restore(file: ModelFile, path: str, arch: str | None, trust: bool) -> Stored:
    """The model in a checkpoint or release. Code that the file names runs only if the caller allows it."""
    header = read_header(file.extras["dpaudit"], path)
    with torch_seeded(0):
        model = _rebuilt(header.model, path, arch, trust)
    load_weights(model.net, file.weights, path)
    provenance = _provenance(header.origin, file, path) if header.origin else None
    earlier = _earlier(header, file)
    privacy = _corrected(header, earlier, path)
    stored = Stored(model.eval(), privacy, header.recipe, provenance, tuple(earlier), file.extras.get("start"))
    model.stages = tuple(stored.stages())
    return stored


def _open_ours(path: str) -> ModelFile:
    file = open_model_file(path, trust=False)
    if not is_ours(file):
        raise InputError(f"{path} was not written by dpaudit, so it holds no preprocessing, recipe or ledger to go by.")
    return file


def open_stored(path: str, arch: str | None, trust: bool) -> Stored:
    """The checkpoint or release at `path`. Any other file is refused."""
    return restore(_open_ours(path), path, arch, trust)


def open_header(path: str) -> Header:
    """Its header alone, for which no network is built."""
    file = _open_ours(path)
    header = read_header(file.extras["dpaudit"], path)
    return header.replace(privacy=_corrected(header, _earlier(header, file), path))


def _earlier(header: Header, file: ModelFile) -> list[Stage]:
    all_hashes = file.extras.get("earlier_hashes") or [None] * len(header.earlier)
    return [
        Stage(hashes=None if hashes is None else hashes.numpy(), **stage.fields())
        for stage, hashes in zip(header.earlier, all_hashes, strict=True)
    ]


def _corrected(header: Header, earlier: list[Stage], path: str) -> Privacy:
    """Version 1 stored too low an ε at a tiny δ, and after stages on other rows or other users."""
    privacy = header.privacy
    if header.format_version > 1 or privacy.ledger is None or privacy.epsilon is None or privacy.delta is None:
        return privacy
    stated, own = privacy.epsilon, privacy.ledger[-1:]
    if privacy.delta < 1e-9:
        privacy = privacy.restated(privacy.ledger)
    privacy = with_earlier_stages(privacy, own, earlier)
    if any(stage.ledger and stage.unit != privacy.unit for stage in earlier):
        return Privacy.unknown("its stages were private for different units, so no one ε covers them")
    if privacy.unit == "user" and privacy.stages:
        privacy = privacy.with_caveats(notices.caveat("users-unchecked"))
    if (privacy.epsilon or 0) <= stated:  # What the file states still holds.
        return privacy.replace(epsilon=stated, accountant=header.privacy.accountant)
    notices.warn("epsilon-corrected", file=path, stored=stated)
    return privacy


def _rebuilt(spec: ModelSpec, path: str, arch: str | None, trust: bool) -> Classifier:
    if spec.is_builtin:
        return build_classifier(spec)
    if arch is None or not is_factory(arch):
        if not (trust and is_factory(spec.arch)):
            named = spec.arch if is_factory(spec.arch) else "file.py:factory"
            raise InputError(f"{path} holds your own architecture. Pass --arch {named} to run its code.")
        arch = spec.arch
    net = call_factory(arch)
    return build_classifier(spec.replace(arch=arch), fold_batch_norm(net) if spec.folded else net)


def _provenance(origin: Origin, file: ModelFile, path: str) -> Provenance:
    hashes = file.extras.get("train_hashes")
    if not isinstance(hashes, Tensor) or hashes.dtype != torch.int64 or hashes.ndim != 1:
        raise InputError(f"{path} is damaged: its record of training rows is missing. Train it again.")
    owned = file.extras.get("owned_hashes")
    provenance = Provenance(
        origin.options,
        origin.fingerprint,
        hashes.numpy(),
        origin.duplicate_rate,
        origin.group_digests,
        owned.numpy() if isinstance(owned, Tensor) else None,
    )
    return provenance.moved(origin.folder, Path(path).absolute().parent)
