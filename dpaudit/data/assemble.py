"""From a source to a data set with training and test rows."""

from dataclasses import replace

import numpy as np

from dpaudit.data.column import Column, concatenate
from dpaudit.data.dataset import Dataset, Layout, Part, Rows, Source
from dpaudit.data.groups import edges_of
from dpaudit.data.kinds import kind_of
from dpaudit.data.layout import encode_rows, fit_layout
from dpaudit.data.names import name_key
from dpaudit.data.slips import warn_of_giveaways
from dpaudit.data.sources import read_source
from dpaudit.data.spec import DataSpec
from dpaudit.data.splits import stratified_split, thinned
from dpaudit.data.table import Table
from dpaudit.data.transforms import pad_source, shape_before_padding
from dpaudit.data.units import settle_units
from dpaudit.data.users import split_users
from dpaudit.errors import InputError
from dpaudit.notices import Notice, caveat


def load_source(spec: DataSpec, layout: Layout | None = None) -> Source:
    """Read --data, with its test split replaced by --test-data if that is given. Both are read to fit `layout`."""
    if layout and spec.pad and kind_of(layout).is_picture:
        layout = layout.replace(shape=shape_before_padding(layout.shape, spec.pad))
    source = read_source(spec.data, spec, layout)
    if spec.test_data is None:
        return source
    if layout is None and not kind_of(source).has_columns:
        layout = Layout(kind=source.kind, shape=source.main.array.shape[1:], classes=[])
    alike = _with_same_bins(spec, source.main).replace(bounds=source.deep_range or spec.bounds)
    other = read_source(spec.test_data, alike, layout)
    main, test = source.main, other.test or other.main
    if isinstance(main.features, Table) and isinstance(test.features, Table):
        main, test = (
            replace(main, features=main.table.beside(test.table)),
            replace(test, features=test.table.beside(main.table)),
        )
    return replace(source, main=main, test=test)


def _with_same_bins(spec: DataSpec, main: Part) -> DataSpec:
    """Quantile bins must not be computed afresh on the test file, or the groups would differ."""
    groups = {name_key(title): group for title, group in main.groups.items()}
    bins = dict(spec.bin)
    for name in bins:
        group = groups.get(name_key(name))
        if group and (edges := edges_of(group)):
            bins[name] = edges * 2  # Repeated, since a lone number would mean a count.
    return spec.replace(bin=bins)


def assemble(
    source: Source, spec: DataSpec, layout: Layout | None = None, split: bool = True, foreign: bool = False
) -> Dataset:
    """Split and encode, by `layout` or by a new one. Without `split`, a source with no test split is all test rows."""
    source = settle_units(source, spec, layout)
    if spec.pad:
        source = pad_source(source, spec)
    source = _with_origins(source)
    train, test = _split(source, spec, split)
    caveats: list[Notice] = []
    if layout is None:
        layout, caveats = fit_layout(source, train if len(train) else test, test, spec, foreign)
    caveats += source.caveats
    rows_were_chosen = source.test is None or spec.thin or spec.simulate_users
    if rows_were_chosen and not source.is_standard:
        caveats.append(caveat("rows-chosen"))
    train_rows = encode_rows(train, layout, spec, spec.data)
    test_rows = encode_rows(test, layout, spec, spec.test_data or spec.data)
    train_rows, test_rows = _share_group_names(train_rows, test_rows, spec.keep_case)
    return Dataset(spec.data, layout, train_rows, test_rows, tuple(caveats), spec.user_column, spec.test_data)


def _with_origins(source: Source) -> Source:
    features = source.main.features
    origin = features.lines if isinstance(features, Table) else np.arange(len(features))
    return replace(source, main=replace(source.main, origin=origin))


def _split(source: Source, spec: DataSpec, split: bool) -> tuple[Part, Part]:
    main = source.main
    if spec.has_users:
        train, test = split_users(source, spec, split)
    elif source.test is not None:
        train, test = main, source.test
    elif split:
        kept, held = stratified_split(main.labels.codes, spec.test_fraction, spec.split_seed)
        train, test = main.take(kept), main.take(held)
    else:
        train, test = main.emptied(), main
    if not len(test):
        raise InputError(f"{spec.data} has too few rows of each class to hold any out. Pass --test-data.")
    if spec.thin and len(train):
        train = train.take(thinned(train.labels, spec.thin, spec.split_seed))
        if not len(train):
            raise InputError("--thin leaves no training rows. Keep a larger share.")
    return train, test


def _share_group_names(train: Rows, test: Rows, keep_case: bool) -> tuple[Rows, Rows]:
    """Give both splits one list of names, so that a group missing from either stays visible."""
    train_groups, test_groups = {}, dict(test.groups)
    for title, theirs in test.groups.items():
        if title not in train.groups:
            continue
        ours = train.groups[title]
        spelling = {name_key(name, keep_case): name for name in ours.names}
        respelt = tuple(spelling.get(name_key(name, keep_case), name) for name in theirs.names)
        both = concatenate([ours, Column(theirs.codes, respelt)])
        train_groups[title] = Column(both.codes[: len(ours)], both.names)
        test_groups[title] = Column(both.codes[len(ours) :], both.names)
    return replace(train, groups=train_groups), replace(test, groups=test_groups)


def training_dataset(source: Source, spec: DataSpec, layout: Layout | None = None) -> Dataset:
    """A source as data to train on."""
    dataset = assemble(source, spec, layout)
    if len(np.unique(dataset.train.y)) < 2:
        raise InputError(f"The training rows of {dataset.name} hold only one class. A classifier needs two or more.")
    warn_of_giveaways(dataset)
    return dataset


def load_dataset(spec: DataSpec) -> Dataset:
    """Read the data that `spec` names, to train on."""
    return training_dataset(load_source(spec), spec)
