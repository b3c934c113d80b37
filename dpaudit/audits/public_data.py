"""Where public data comes from, and how it is shifted away from the private data."""

from dataclasses import replace

import numpy as np

from dpaudit.config import DataOptions, Settings
from dpaudit.data import synthetic, transforms
from dpaudit.data.dataset import Dataset, Layout, Rows
from dpaudit.data.layout import encode_rows
from dpaudit.data.sources import is_builtin, read_source
from dpaudit.data.splits import stratified_split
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
    part = source.main
    if (
        source.kind == layout.kind == "image"
        and isinstance(part.features, np.ndarray)
        and part.features.shape[1:] != layout.shape
    ):
        part = replace(part, features=transforms.fit_images(part.features, layout.shape))
        notes.append(f"The public images were converted to the private ones' shape, {layout.shape}.")
    rows = encode_rows(part, layout, options, name, notes)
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


def default_shifts(layout: Layout, settings: Settings) -> list[float]:
    if settings.shift_kind != "rotation":
        return (
            [0.0, 0.25, 0.5] if settings.shift_kind == "noise" else [0.0, layout.shape[-1] // 4, layout.shape[-1] // 2]
        )
    return {"patches": [0.0, 30.0, 60.0, 90.0], "image": [0.0, 45.0, 90.0]}.get(layout.kind, [0.0])


def shifted(rows: Rows, layout: Layout, amount: float, settings: Settings) -> Rows:
    kind = settings.shift_kind
    if amount == 0:
        return rows
    if (kind, layout.kind) == ("rotation", "patches"):
        return replace(rows, x=synthetic.rotate_features(rows.x, settings, amount))
    if (kind, layout.kind) == ("rotation", "image"):
        return replace(rows, x=transforms.rotate_images(rows.x, amount))
    if (kind, layout.kind) == ("padding", "image") and amount % 1 == 0 and 0 < amount <= 256:
        return replace(rows, x=transforms.shrink_into_border(rows.x, int(amount)))
    if kind == "noise" and layout.kind != "table" and amount > 0:
        return replace(rows, x=transforms.add_noise(rows.x, amount, layout.bounds, settings.split_seed + len(rows)))
    raise InputError(
        f"A {kind} shift of {amount:g} cannot apply to {layout.kind} data. Change --shift or --shift-kind."
    )
