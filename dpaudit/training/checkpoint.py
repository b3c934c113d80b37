"""dpaudit's two model files.

A checkpoint is a dict that `torch.load(weights_only=True)` opens: `dpaudit` (a JSON header), `state_dict` and
`train_hashes`, plus `earlier_hashes` and `start` after fine-tuning. It can tell whether a record was trained on,
so it is as private as the data. A release is a safetensors file whose header holds only the architecture, the
preprocessing, and the privacy of this and any earlier training.
"""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from pydantic import Field, ValidationError
from torch import Tensor

from dpaudit.config import DataOptions
from dpaudit.data.provenance import Provenance
from dpaudit.errors import InputError
from dpaudit.files import write_atomically
from dpaudit.models.backbones import fold_batch_norm
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, is_factory
from dpaudit.models.model_files import ModelFile, load_weights
from dpaudit.privacy.plan import History, Privacy
from dpaudit.record import Record
from dpaudit.training.devices import torch_seeded
from dpaudit.training.recipe import Recipe
from dpaudit.training.transfer import Stage

FORMAT_VERSION = 1


class _Origin(Record):
    options: DataOptions
    fingerprint: str
    duplicate_rate: float
    folder: str  # Where the checkpoint was written, to find data that moves with it.


class _Earlier(Record):
    history: History | None
    duplicate_rate: float
    unit: str
    caveats: tuple[str, ...]


class _Header(Record):
    format_version: int
    model: ModelSpec
    privacy: Privacy
    recipe: Recipe | None = None
    origin: _Origin | None = None
    earlier: list[_Earlier] = Field(default_factory=list)


@dataclass(frozen=True)
class Stored:
    model: Classifier
    privacy: Privacy
    recipe: Recipe | None = None
    provenance: Provenance | None = None
    earlier: list[Stage] = field(default_factory=list)
    start: Mapping[str, Tensor] | None = None  # The pre-trained weights that the run began from.

    def stages(self) -> list[Stage]:
        """Every training that these weights have been through."""
        privacy, source = self.privacy, self.provenance
        if source is None and privacy.history is None and privacy.epsilon is not None:
            raise InputError("This model's ε is not DP-SGD's, so further training cannot be added to it.")
        hashes, rate = (source.train_hashes, source.duplicate_rate) if source else (None, 0.0)
        own = Stage(privacy.history and privacy.history[-1:], hashes, rate, privacy.unit, tuple(privacy.caveats))
        return [*self.earlier, own]


def _weights(model: Classifier) -> dict[str, Tensor]:
    state = model.net.state_dict()
    return {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}


def save_checkpoint(path: str | Path, stored: Stored) -> None:
    header = _Header(
        format_version=FORMAT_VERSION, model=stored.model.spec, privacy=stored.privacy, recipe=stored.recipe
    )
    content: dict[str, object] = {"state_dict": _weights(stored.model)}
    if source := stored.provenance:
        origin = _Origin(
            options=source.options,
            fingerprint=source.fingerprint,
            duplicate_rate=source.duplicate_rate,
            folder=str(Path(path).absolute().parent),
        )
        header = header.model_copy(update={"origin": origin})
        content["train_hashes"] = torch.tensor(source.train_hashes)
    if stored.earlier:
        earlier = [
            _Earlier(history=s.history, duplicate_rate=s.duplicate_rate, unit=s.unit, caveats=s.caveats)
            for s in stored.earlier
        ]
        header = header.model_copy(update={"earlier": earlier})
        content["earlier_hashes"] = [None if s.hashes is None else torch.tensor(s.hashes) for s in stored.earlier]
    if stored.start is not None:
        content["start"] = {key: value.cpu() for key, value in stored.start.items()}
    buffer = io.BytesIO()
    torch.save({"dpaudit": header.model_dump_json(), **content}, buffer)
    write_atomically(path, buffer.getvalue(), private=True)


def save_release(path: str | Path, stored: Stored) -> None:
    spec = stored.model.spec
    spec = spec.model_copy(update={"arch": "custom"}) if is_factory(spec.arch) else spec  # It may hold a path.
    # A column's least and greatest values are single people's, and the model does not need them.
    features = [
        each if each.declared else each.model_copy(update={"low": 0, "high": 0}) for each in spec.layout.features
    ]
    spec = spec.model_copy(update={"layout": spec.layout.model_copy(update={"features": features})})
    earlier = [_Earlier(history=s.history, duplicate_rate=0, unit=s.unit, caveats=s.caveats) for s in stored.earlier]
    header = _Header(format_version=FORMAT_VERSION, model=spec, privacy=stored.privacy, earlier=earlier)
    text = header.model_dump_json(exclude=None if earlier else {"earlier"})
    write_atomically(path, safetensors.torch.save(_weights(stored.model), {"dpaudit": text}))


def is_ours(file: ModelFile) -> bool:
    return "dpaudit" in file.extras


def restore(file: ModelFile, path: str, arch: str | None, trust: bool) -> Stored:
    """The model in a checkpoint or release. Code that the file names runs only if the caller allows it."""
    header = _read_header(file, path)
    spec = header.model
    with torch_seeded(0):
        if spec.is_builtin:
            model = build_classifier(spec)
        else:
            arch = arch if is_factory(arch) else spec.arch if trust and is_factory(spec.arch) else None
            if arch is None:
                named = spec.arch if is_factory(spec.arch) else "file.py:factory"
                raise InputError(f"{path} holds your own architecture. Pass --arch {named} to run its code.")
            net = fold_batch_norm(call_factory(arch)) if spec.folded else call_factory(arch)
            model = build_classifier(spec.model_copy(update={"arch": arch}), net)
    load_weights(model.net, file.weights, path)
    provenance = None
    if origin := header.origin:
        hashes = file.extras.get("train_hashes")
        if not isinstance(hashes, Tensor) or hashes.dtype != torch.int64 or hashes.ndim != 1:
            raise InputError(f"{path} is damaged: its record of training rows is missing. Train it again.")
        provenance = Provenance(origin.options, origin.fingerprint, hashes.numpy(), origin.duplicate_rate)
        provenance = provenance.moved(origin.folder, Path(path).absolute().parent)
    rows = file.extras.get("earlier_hashes") or [None] * len(header.earlier)
    earlier = [
        Stage(
            stage.history, None if hashes is None else hashes.numpy(), stage.duplicate_rate, stage.unit, stage.caveats
        )
        for stage, hashes in zip(header.earlier, rows, strict=True)
    ]
    return Stored(model.eval(), header.privacy, header.recipe, provenance, earlier, file.extras.get("start"))


def _read_header(file: ModelFile, path: str) -> _Header:
    try:
        raw = json.loads(file.extras["dpaudit"])
        version = raw["format_version"]
        if version <= FORMAT_VERSION:
            header = _Header.model_validate(raw)
            if len(header.model.layout.classes) < 2:
                raise ValueError
            return header
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} has a damaged header, at {where[:80]}. Copy or train it again.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{path} has a damaged header. Copy or train it again.") from None
    raise InputError(f"{path} has format version {version}, from a newer dpaudit than this one. Upgrade dpaudit.")
