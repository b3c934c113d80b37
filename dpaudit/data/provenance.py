"""Remembering which rows a model trained on, so that they are never scored as test rows."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dpaudit.config import DataOptions
from dpaudit.data.assemble import assemble, load_source
from dpaudit.data.dataset import Dataset, Layout, Source
from dpaudit.data.sources import is_builtin
from dpaudit.errors import InputError

_PATHS = ("data", "test_data", "metadata")
# How one file is written, or split and thinned; none of it carries over to another file.
_PER_FILE = ("test_data", "metadata", "separator", "decimal", "encoding", "sheet", "channels", "thin")


@dataclass(frozen=True)
class Provenance:
    options: DataOptions
    fingerprint: str
    train_hashes: np.ndarray
    duplicate_rate: float  # The share of the held-out rows that equal some training row by chance.

    @classmethod
    def of(cls, dataset: Dataset, options: DataOptions) -> "Provenance":
        train, test = dataset.train.hashes(), dataset.test.hashes()
        values = {name: getattr(options, name) for name in DataOptions.model_fields}
        for name in _PATHS:
            if values[name] and not is_builtin(values[name]) and os.path.exists(values[name]):
                values[name] = os.path.abspath(values[name])
        return cls(
            DataOptions(**values), _digest(dataset, train, test), np.unique(train), float(np.isin(test, train).mean())
        )

    def moved(self, old_folder: str, new_folder: Path) -> "Provenance":
        """Follow data that has moved along with the checkpoint."""
        changes = {}
        for name in _PATHS:
            path = getattr(self.options, name)
            if path and os.path.isabs(path) and not os.path.exists(path):
                beside = os.path.normpath(new_folder / os.path.relpath(path, old_folder))
                changes[name] = beside if os.path.exists(beside) else path
        return replace(self, options=self.options.model_copy(update=changes))


def _digest(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> str:
    parts = (train, dataset.train.y, test, dataset.test.y)
    return hashlib.sha256(b"|".join(part.astype("<i8").tobytes() for part in parts)).hexdigest()


def fingerprint(dataset: Dataset) -> str:
    return _digest(dataset, dataset.train.hashes(), dataset.test.hashes())


def reload(
    provenance: Provenance, layout: Layout, asked: DataOptions, source: Source | None = None
) -> tuple[Dataset, bool]:
    """The data to audit a model on, and whether its training rows are the ones the model saw."""
    if source is not None:
        return _other_data(assemble(source, asked, layout, split=False), provenance)
    stored = provenance.options
    given = {name: getattr(asked, name) for name in asked.model_fields_set & set(DataOptions.model_fields)}
    if "group" in given:
        given.setdefault("bin", {name: edges for name, edges in stored.bin.items() if name in asked.group})
    if "data" in given and os.path.abspath(asked.data) != os.path.abspath(stored.data):
        options = stored.model_copy(update={name: getattr(DataOptions(), name) for name in _PER_FILE} | given)
    else:
        options = stored.model_copy(update=given)
    if "data" not in given and not is_builtin(options.data) and not os.path.exists(options.data):
        if "test_data" not in given:
            raise InputError(f"The model was trained on {stored.data}, which is not there now. Pass --data.")
        options = options.model_copy(update={"data": options.test_data, "test_data": None})
    source = load_source(options, layout)
    as_trained = options.model_copy(update={k: getattr(stored, k) for k in ("test_fraction", "split_seed", "thin")})
    try:
        dataset = assemble(source, as_trained, layout)
        if fingerprint(dataset) == provenance.fingerprint:
            return dataset, True
    except InputError:
        pass  # Other data need not be fit to split. Any real fault is raised again below.
    if not given.keys() & {"data", "test_data", "synthetic"}:
        raise InputError(
            f"{stored.data} has changed since the model was trained, so its held-out rows cannot be found. "
            "Restore it, or name it with --data to score the rows that the model did not train on."
        )
    dataset = assemble(source, options, layout, split=False)
    if "data" not in given and len(dataset.train):
        seen = np.flatnonzero(np.isin(dataset.train.hashes(), provenance.train_hashes))
        dataset = replace(dataset, train=dataset.train.take(seen))
    return _other_data(dataset, provenance)


def _other_data(dataset: Dataset, provenance: Provenance) -> tuple[Dataset, bool]:
    same = np.array_equal(np.unique(dataset.train.hashes()), provenance.train_hashes)
    return without_training_rows(dataset, provenance), same


def explained_by_chance(seen: np.ndarray, provenance: Provenance) -> bool:
    """Whether these rows equal training rows no more often than the held-out rows did."""
    rate = provenance.duplicate_rate
    return bool(seen.sum() <= len(seen) * rate + 3 * np.sqrt(len(seen) * rate * (1 - rate)))


def without_training_rows(dataset: Dataset, provenance: Provenance) -> Dataset:
    """Leave out test rows that the model trained on, unless chance duplicates explain them."""
    seen = np.isin(dataset.test.hashes(), provenance.train_hashes)
    count = int(seen.sum())
    if not count:
        return dataset
    if explained_by_chance(seen, provenance):
        return dataset.warn(f"{count:,} test rows equal a training row, no more than in the held-out split.")
    if seen.all():
        raise InputError("The model was trained on every one of these rows. Pass data that it has not seen.")
    dataset = replace(dataset, test=dataset.test.take(np.flatnonzero(~seen)))
    return dataset.warn(f"{count:,} of {len(seen):,} rows were left out, because the model was trained on them.")
