"""Where public data comes from, and how it is shifted away from the private data."""

from dataclasses import replace

import numpy as np

from dpaudit.config import DataOptions, Settings
from dpaudit.data import synthetic
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.data.layout import encode_rows
from dpaudit.data.sources import is_builtin, read_source
from dpaudit.data.splits import stratified_split
from dpaudit.data.transforms import rotate_images
from dpaudit.errors import InputError


def split_public(dataset: Dataset, settings: Settings) -> tuple[Dataset, Dataset]:
    """The private data set and the public one, which share no row."""
    if settings.public_data:
        return _named_public(dataset, settings.public_data, settings)
    if dataset.layout.kind == "patches":
        part = synthetic.draw(settings.synthetic, settings.synthetic.records, settings.split_seed, stream=3)
        rows = encode_rows(part, dataset.layout, settings, "synthetic", [])
        return dataset, replace(dataset, name="a fresh synthetic sample", train=rows)
    kept, public = stratified_split(dataset.train.y, settings.public_fraction, settings.split_seed, stream=1)
    if not len(public):
        raise InputError("There are too few training rows to set some aside as public. Pass --public-data.")
    name = f"{settings.public_fraction:.0%} of the training rows"
    return replace(dataset, train=dataset.train.take(kept)), replace(
        dataset, name=name, train=dataset.train.take(public)
    )


def _named_public(dataset: Dataset, name: str, settings: Settings) -> tuple[Dataset, Dataset]:
    options = DataOptions(label=None if is_builtin(name) else settings.label, keep_case=settings.keep_case)
    source = read_source(name, options, dataset.layout)
    layout, notes = dataset.layout, source.notes
    if (source.main.labels.lookup(layout.classes, settings.keep_case) < 0).any():
        layout = layout.model_copy(update={"classes": list(source.main.labels.names)})
    rows = encode_rows(source.main, layout, options, name, notes)
    hashes = rows.hashes()
    by_chance = np.isin(dataset.test.hashes(), dataset.train.hashes()).mean()
    for split, private in (("training", dataset.train), ("test", dataset.test)):
        shared = np.isin(private.hashes(), hashes)
        if shared.mean() > 0.01 + 2 * by_chance * max(1, len(rows) / len(dataset.train)):
            raise InputError(
                f"{shared.sum():,} of the private {split} rows are also in {name}, so they would be used without "
                "privacy. Remove them, or leave out --public-data to set aside a disjoint share."
            )
    return dataset.warn(*notes), replace(dataset, name=name, layout=layout, train=rows)


def default_shifts(dataset: Dataset) -> list[float]:
    shifts = {"patches": [0.0, 30.0, 60.0, 90.0], "image": [0.0, 45.0, 90.0]}
    return shifts.get(dataset.layout.kind, [0.0])


def shifted(public: Dataset, amount: float, settings: Settings) -> Rows:
    rows, kind = public.train, public.layout.kind
    if amount == 0:
        return rows
    if kind == "patches":
        return replace(rows, x=synthetic.rotate_features(rows.x, settings, amount))
    if kind == "image":
        return replace(rows, x=rotate_images(rows.x, amount))
    raise InputError(f"--shift rotates images or synthetic features, and cannot apply to {kind} data. Leave it out.")
