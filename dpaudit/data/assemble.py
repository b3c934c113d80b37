"""From a source to a data set with training and test rows."""

from dataclasses import replace

import numpy as np

from dpaudit.config import DataOptions
from dpaudit.data.column import Column, concatenate, name_key
from dpaudit.data.dataset import Dataset, Layout, Part, Rows, Source
from dpaudit.data.layout import encode_rows, fit_layout
from dpaudit.data.sources import read_source
from dpaudit.data.splits import stratified_split, thinned
from dpaudit.data.table import Table
from dpaudit.data.transforms import pad_source
from dpaudit.data.users import split_users
from dpaudit.errors import InputError

_SELECTION_CAVEAT = (
    "ε is about the training rows as chosen. Choosing them (the held-out split, --thin) looks at the whole file; "
    "--test-data avoids the split."
)


def load_source(options: DataOptions, layout: Layout | None = None) -> Source:
    """Read --data, with its test split replaced by --test-data if that is given."""
    if layout and layout.kind == "image" and options.pad:
        channels, height, width = layout.shape
        layout = layout.model_copy(update={"shape": (channels, height - 2 * options.pad, width - 2 * options.pad)})
    source = read_source(options.data, options, layout)
    if options.test_data is None:
        return source
    if layout is None and not isinstance(source.main.features, Table):
        layout = Layout(kind=source.kind, shape=source.main.features.shape[1:], classes=[])
    other = read_source(options.test_data, _with_same_bins(options, source.main), layout)
    return replace(source, test=other.test or other.main, notes=source.notes + other.notes)


def _with_same_bins(options: DataOptions, main: Part) -> DataOptions:
    """Quantile bins must not be computed afresh on the test file, or the groups would differ."""
    bins = {}
    for name, spec in options.bin.items():
        group = next((g for title, g in main.groups.items() if name_key(title) == name_key(name)), None)
        edges = [float(text.rsplit("< ", 1)[1]) for text in (group.names if group else ()) if "< " in text]
        bins[name] = edges * 2 if edges else spec  # Repeated, since a lone number would mean a count.
    return options.model_copy(update={"bin": bins})


def assemble(
    source: Source,
    options: DataOptions,
    layout: Layout | None = None,
    split: bool = True,
    foreign: bool = False,
) -> Dataset:
    """Split and encode. Without `split`, a source that has no test split is all test rows."""
    notes, caveats = list(source.notes), list[str]()
    source = pad_source(source, options) if options.pad else source
    features = source.main.features
    origin = features.lines if isinstance(features, Table) else np.arange(len(features))
    source = replace(source, main=replace(source.main, origin=origin))
    train, test = source.main, source.test
    if options.has_users:
        train, test = split_users(source, options, split, notes)
    elif test is None and split:
        kept, held = stratified_split(train.labels.codes, options.test_fraction, options.split_seed)
        train, test = train.take(kept), train.take(held)
    elif test is None:
        train, test = train.take(np.arange(0)), train
    if not len(test):
        raise InputError(f"{options.data} has too few rows of each class to hold any out. Pass --test-data.")
    if options.thin and len(train):
        train = train.take(thinned(train.labels, options.thin, options.split_seed))
        if not len(train):
            raise InputError("--thin leaves no training rows. Keep a larger share.")
    if layout is None:
        layout, caveats = fit_layout(source, train if len(train) else test, test, options, notes, foreign)
    caveats += source.caveats
    if (source.test is None or options.thin or options.simulate_users) and not source.is_standard:
        caveats.append(_SELECTION_CAVEAT)
    train_rows, test_rows = share_group_names(
        encode_rows(train, layout, options, options.data, notes),
        encode_rows(test, layout, options, options.test_data or options.data, notes),
        options.keep_case,
    )
    return Dataset(options.data, layout, train_rows, test_rows, tuple(dict.fromkeys(notes)), tuple(caveats))


def share_group_names(train: Rows, test: Rows, keep_case: bool) -> tuple[Rows, Rows]:
    """Give both splits one list of names, so that a group missing from either stays visible."""
    train_groups, test_groups = {}, dict(test.groups)
    for title in test.groups:
        if title in train.groups:
            ours, theirs = train.groups[title], test.groups[title]
            spelling = {name_key(name, keep_case): name for name in ours.names}
            theirs = Column(theirs.codes, tuple(spelling.get(name_key(n, keep_case), n) for n in theirs.names))
            both = concatenate([ours, theirs])
            train_groups[title] = Column(both.codes[: len(ours)], both.names)
            test_groups[title] = Column(both.codes[len(ours) :], both.names)
    return replace(train, groups=train_groups), replace(test, groups=test_groups)


def load_dataset(options: DataOptions) -> Dataset:
    """The data to train on."""
    return checked_for_training(assemble(load_source(options), options))


def checked_for_training(dataset: Dataset) -> Dataset:
    if len(np.unique(dataset.train.y)) < 2:
        raise InputError(f"The training rows of {dataset.name} hold only one class. A classifier needs two or more.")
    return dataset
