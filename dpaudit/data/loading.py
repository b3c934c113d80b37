"""From the name of a source to a data set with training and test rows."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dpaudit import notices
from dpaudit.config.run import DataConfig
from dpaudit.config.settings import flag_of
from dpaudit.data.arrays import read_npz
from dpaudit.data.arrow import Holds
from dpaudit.data.builtin import BUILTIN, find_batches, find_idx, read_cifar, read_idx
from dpaudit.data.dataset import Dataset, Layout, Part, Rows, Source
from dpaudit.data.diagnostics import warn_of_codes, warn_of_giveaways
from dpaudit.data.hugging_face import names_dataset, open_splits
from dpaudit.data.image_lists import listed_images, read_image_folder
from dpaudit.data.images import pad_source, settle_units, shape_before_padding, voted_shape
from dpaudit.data.kinds import Fitting, kind_of
from dpaudit.data.names import Column, concatenate, name_key
from dpaudit.data.raw import RawRows
from dpaudit.data.splits import HELD_OUT, draws, is_by_position, row_keys, split_users, stratified_split, thinned
from dpaudit.data.survey import Survey
from dpaudit.data.table import Table, header_key
from dpaudit.data.table_source import edges_of, read_table_source, table_source
from dpaudit.errors import InputError, listing, suggest
from dpaudit.notices import Notice, caveat
from dpaudit.tasks import task_of
from dpaudit.tasks.base import Labels
from dpaudit.tasks.classes import with_named_classes

# Tried in order. Anything else is a saved dataset, a folder of images, or a table.
READERS = (
    (lambda path: path.suffix.lower() == ".npz", read_npz),
    (lambda path: path.is_dir() and find_idx(path), read_idx),
    (lambda path: path.is_dir() and find_batches(path), read_cifar),
)
_ARCHIVES = (".tar", ".tar.gz", ".tgz")


def is_builtin(name: str) -> bool:
    """A folder that bears a built-in name wins, so that local files are never passed over for a download."""
    return name in BUILTIN and (name in ("synthetic", "digits") or not Path(name).is_dir())


def is_table(name: str) -> bool:
    """Whether this names a file that is read as a table."""
    path = Path(name)
    return not is_builtin(name) and path.is_file() and not any(applies(path) for applies, _ in READERS)


def read_source(name: str, spec: DataConfig, layout: Layout | None = None) -> Source:
    """The built-in data set, file or folder called `name`. A folder's images are fitted to `layout`."""
    source = BUILTIN[name](spec) if is_builtin(name) else _read_path(name, spec, layout)
    if not source.main.has_table:
        _refuse_column_options(name, source, spec)
    return source


def _refuse_column_options(name: str, source: Source, spec: DataConfig) -> None:
    if unknown := [group for group in spec.group if group not in source.main.groups]:
        raise InputError(f"{name} has no group {unknown[0]!r}. Groups come from tables, .npz files or --metadata.")
    if spec.text:
        raise InputError(f"--text names a column of a table, and {name} is not one. Leave it out.")
    if spec.image and source.kind != "image":
        raise InputError(f"--image names a column of a table, and {name} is not one. Leave it out.")
    if spec.drop or spec.categorical:
        raise InputError(f"--drop and --categorical apply to tables, and {name} is not one. Leave them out.")
    if spec.first_label and is_builtin(name):
        raise InputError(f"--label applies to tables, and the data is {name}. Name your table with --data.")


def _read_path(name: str, spec: DataConfig, layout: Layout | None) -> Source:
    path, shape = Path(name), layout.shape if layout and kind_of(layout).is_picture else None
    if spec.text and spec.image:
        raise InputError("A record is a text or an image. Leave out --text or --image.")
    holds: Holds = "images" if spec.image or shape else "text" if spec.text or (layout and layout.text) else None
    if names_dataset(name):
        return _read_dataset(name, spec, holds, shape)
    if name != "-" and not path.exists():
        hint = suggest(name, BUILTIN) if path.name == name and not path.suffix else "Check the path."
        raise InputError(f"The data {name!r} is neither a file, a folder nor a built-in name. {hint}")
    if name.lower().endswith(_ARCHIVES):
        raise InputError(f"{name} is an archive. Unpack it, and pass what it holds.")
    try:
        for applies, read in READERS:
            if applies(path):
                return read(path, spec)
        if path.is_dir():
            return read_image_folder(path, spec, shape)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or name}: {error.strerror}. Check its permissions.") from None
    source = read_table_source(name, spec, holds)
    return listed_images(source, path.parent, spec, shape) if holds == "images" else source


def _read_dataset(name: str, spec: DataConfig, holds: Holds, shape: tuple[int, ...] | None) -> Source:
    """An `Image` column holds the records, unless --text names others or --drop names it."""
    first, *others = open_splits(name, spec)
    dropped = set(map(header_key, spec.drop))
    images = [title for title in first.columns_of("Image") if header_key(title) not in dropped]
    if images and holds != "text":
        holds = "images"
        spec = spec.replace(image=spec.image or (images[0] if len(images) == 1 else None))
    source = table_source(first.table(holds), spec)
    source = replace(source, class_order=first.class_names(spec.first_label))
    for other in others:
        source = replace(source, test=table_source(other.table(holds), with_same_bins(spec, source.main)).main)
    return listed_images(source, Path(), spec, shape) if holds == "images" else source


# Fitting a layout to training rows, and encoding any rows by a layout.


def fit_layout(labels: Labels, foreign: bool) -> tuple[Layout, list[Notice]]:
    """The layout, and caveats for what it takes from the rows without noise. A `foreign` model does its own scaling."""
    source, train, test, spec, survey = labels
    task = task_of(spec)
    fields, label_caveats = task.fit(labels)
    classes = fields.get("classes", [])
    if fields.get("has_learnt_classes"):
        with notices.ignored():  # If it refuses, no more need be spent.
            with_named_classes((train, test), classes, spec)
    if task.has_classes and len(classes) < 2 and not foreign:
        raise InputError(f"The data has only one class, {listing(classes)}. A classifier needs two or more.")
    layout, caveats = kind_of(source).fit_layout(Fitting(source, train, test, classes, spec, foreign, survey))
    return layout.replace(**fields).with_known(task=None if task.has_classes else task.name), label_caveats + caveats


def with_classes_of(layout: Layout, labels: Labels) -> tuple[Layout, list[Notice]]:
    """A stored model's layout, to train on these rows. It keeps its classes or scale unless they have others."""
    spec, task = labels.spec, task_of(layout)
    if task_of(spec) is not task:
        raise InputError(f"The --init model is for --task {task.name}, and this run for {spec.task}. They must agree.")
    asked = set(map(header_key, spec.label))
    if inputs := [each.name for each in layout.features if header_key(each.name) in asked]:
        raise InputError(f"{inputs[0]!r} is an input of the --init model, so it cannot be the label.")
    _require_same_labels(layout, spec)
    is_other_label = layout.label and asked and header_key(layout.label) not in asked
    if not task.has_classes and not is_other_label:
        return layout, []  # Its outputs keep their meaning.
    fields, caveats = task.fit(labels)
    if not task.has_classes:  # Another amount has a scale of its own.
        return layout.replace(label=spec.first_label, **fields), caveats
    names = fields["classes"]
    if (Column(np.arange(len(names)), tuple(names)).match(layout.classes, spec.keep_case) >= 0).all():
        del fields["classes"]
    return layout.replace(label=spec.first_label, **fields), caveats


def _require_same_labels(layout: Layout, spec: DataConfig) -> None:
    if not (layout.labels and spec.label):
        return
    stored, given = (list(map(header_key, names)) for names in (layout.labels, spec.label))
    if kind_of(layout).has_columns:  # A table's labels are found by name, and an array's by position.
        stored, given = sorted(stored), sorted(given)
    if stored != given:
        raise InputError(
            f"The --init model predicts {listing(layout.labels)}, and this run {listing(spec.label)}. They must agree."
        )


def encode_rows(part: Part, layout: Layout, spec: DataConfig, name: str) -> Rows:
    """The rows of `part`, from the source called `name`, as a model with this layout takes them."""
    y = task_of(layout).encode(part, layout, spec, name)
    kind = kind_of(layout)
    if isinstance(part.features, Table) != kind.has_columns:
        raise InputError(f"The model expects {kind.name} data, which {name} is not. Check --data.")
    return Rows(kind.encode(part, layout, spec, name), y, part.groups, part.users, part.origin)


# From a source to a data set with training and test rows.


def load_source(spec: DataConfig, layout: Layout | None = None) -> Source:
    """Read --data, with its test split replaced by --test-data if that is given. Both are read to fit `layout`."""
    if layout and spec.pad and kind_of(layout).is_picture:
        layout = layout.replace(shape=shape_before_padding(layout.shape, spec.pad))
    source = read_source(spec.data, spec, layout)
    if source.image_files and (spec.test_data or not source.image_files.read):
        source = replace(source, image_files=replace(source.image_files, read=partial(_read_again, spec)))
    if spec.test_data is None:
        return source
    if layout is None and not kind_of(source).has_columns:
        layout = Layout(kind=source.kind, shape=source.main.array.shape[1:], classes=[])
    alike = with_same_bins(spec, source.main).replace(bounds=source.deep_range or spec.bounds)
    other = read_source(spec.test_data, alike, layout)
    main, test = source.main, other.test or other.main
    if isinstance(main.features, Table) and isinstance(test.features, Table):
        main, test = (
            replace(main, features=main.table.beside(test.table)),
            replace(test, features=test.table.beside(main.table)),
        )
    return replace(source, main=main, test=test)


def _read_again(spec: DataConfig, shape: tuple[int, ...]) -> Source:
    return load_source(spec.replace(pad=0), Layout(kind="image", shape=shape, classes=[]))


def with_same_bins(spec: DataConfig, main: Part) -> DataConfig:
    """Quantile bins must not be computed afresh on the test file, or the groups would differ."""
    groups = {name_key(title): group for title, group in main.groups.items()}
    bins = dict(spec.bin)
    for name in bins:
        group = groups.get(name_key(name))
        if group and (edges := edges_of(group)):
            bins[name] = edges * 2  # Repeated, since a lone number would mean a count.
    return spec.replace(bin=bins)


def assemble(
    source: Source,
    spec: DataConfig,
    layout: Layout | None = None,
    split: bool = True,
    foreign: bool = False,
    survey: Survey | None = None,
    refits_classes: bool = False,
) -> Dataset:
    """Split and encode, by `layout` or by a new one. Without `split`, a source with no test split is all test rows.

    A `survey` learns with noise what the layout needs. With `refits_classes`, a given layout may get other classes.
    """
    _refuse_class_options(spec)
    survey = None if source.is_standard else survey
    source = _in_one_shape(source, spec, layout, survey)
    source = settle_units(source, spec, layout)
    if spec.pad:
        source = pad_source(source, spec)
    source = _with_origins(source)
    if survey or (split and not is_by_position(source, spec)):
        keys = row_keys(source.main, spec, [*source.not_features, spec.text or ""])
        source = replace(source, main=replace(source.main, keys=keys))
    train, test = _split(source, spec, split)
    if survey:
        _count(train, spec, survey)
    caveats: list[Notice] = []
    if layout is None:
        layout, caveats = fit_layout(Labels(source, train if len(train) else test, test, spec, survey), foreign)
    elif refits_classes:
        layout, caveats = with_classes_of(layout, Labels(source, train, test, spec, survey))
    if layout.has_learnt_classes:
        train, test = with_named_classes((train, test), layout.classes, spec)
    caveats += source.caveats
    was_split_by_position = spec.by_position and (source.test is None or spec.thin)
    if (was_split_by_position or spec.simulate_users) and not source.is_standard:
        caveats.append(caveat("rows-chosen"))
    train_rows = encode_rows(train, layout, spec, spec.data)
    test_rows = encode_rows(test, layout, spec, spec.test_data or spec.data)
    if test.raw or kind_of(layout).has_columns:
        test_rows = replace(test_rows, raw=raw_rows(test, source, spec, layout.decimal))
    train_rows, test_rows = _share_group_names(train_rows, test_rows, spec.keep_case)
    dataset = Dataset(spec.data, layout, train_rows, test_rows, tuple(caveats), spec.user_column, spec.test_data)
    dataset = replace(dataset, is_standard=source.is_standard, train_keys=train.keys)
    dataset = replace(dataset, is_split_by_position=spec.by_position, has_given_test=source.test is not None)
    return replace(dataset, units=survey.units, ledger=survey.ledger.entries) if survey else dataset


def raw_rows(part: Part, source: Source, spec: DataConfig, decimal: str | None = None) -> RawRows:
    """The rows of a table, or those that a Python caller gave, as they were before any encoding."""
    raw = part.raw or RawRows(replace(part.table, usual_decimal=decimal), np.arange(len(part)))
    if not kind_of(source).has_columns:
        return raw
    return replace(raw, labels=tuple(spec.label), unused=(*source.not_features, *spec.drop))


def _refuse_class_options(spec: DataConfig) -> None:
    task = task_of(spec)
    for name in ("thin", "simulate_users", "personal_heads", *["classes"] * (not task.has_probabilities)):
        if getattr(spec, name):
            task.require_classes(flag_of(name))


def _count(train: Part, spec: DataConfig, survey: Survey) -> None:
    assert train.keys is not None
    options = [sorted(map(header_key, names)) for names in (spec.drop, spec.categorical, spec.ranges, spec.categories)]
    users = None if train.users is None else np.sort(train.users.hashes())
    survey.ledger.key_to(np.sort(train.keys), np.sort(train.labels.hashes()), users, options, spec.keep_case)
    if train.users is None:
        survey.count(len(train), "row")
    else:
        survey.count(len(train.users.present()), "user")


def _in_one_shape(source: Source, spec: DataConfig, layout: Layout | None, survey: Survey | None) -> Source:
    """A folder's images in the layout's shape, or in that which a noisy vote chooses."""
    files = source.image_files
    if files is None or files.read is None:
        return source
    if layout and kind_of(layout).is_picture:
        shape = shape_before_padding(layout.shape, spec.pad)
    elif survey:
        shape = voted_shape(files.shapes, spec.image_size, survey)
    else:
        return replace(source, caveats=(*source.caveats, caveat("shape-from-data")))
    return source if shape == source.main.array.shape[1:] else files.read(shape)


def _with_origins(source: Source) -> Source:
    origin = source.main.table.lines if source.main.has_table else np.arange(len(source.main))
    return replace(source, main=replace(source.main, origin=origin))


def _split(source: Source, spec: DataConfig, split: bool) -> tuple[Part, Part]:
    main, at_positions = source.main, is_by_position(source, spec)
    if split and not at_positions and main.has_table and main.table.doubtful_lines:
        main = _without_doubtful_rows(main)
    if spec.has_users:
        train, test = split_users(replace(source, main=main), spec, split)
    elif source.test is not None:
        train, test = main, source.test
    elif not split:
        train, test = main.emptied(), main
    elif at_positions:
        kept, held = stratified_split(main.labels.codes, spec.test_fraction, spec.split_seed)
        train, test = main.take(kept), main.take(held)
    else:
        assert main.keys is not None
        is_held = draws(main.keys, spec.split_seed, HELD_OUT) < spec.test_fraction
        train, test = main.take(np.flatnonzero(~is_held)), main.take(np.flatnonzero(is_held))
    if not len(test) or (split and not len(train)):
        raise InputError(f"{spec.data} has too few rows to hold any out. Pass --test-data.")
    if spec.thin and len(train):
        train = train.take(thinned(train.labels, spec, None if at_positions else train.keys))
        if not len(train):
            raise InputError("--thin leaves no training rows. Keep a larger share.")
    return train, test


def _without_doubtful_rows(main: Part) -> Part:
    """They count as records only because other rows resemble them, so one row could bring in many."""
    is_doubtful = np.isin(main.table.lines, main.table.doubtful_lines)
    if is_doubtful.any():
        notices.warn("rows-skipped", file=main.table.name, lines=main.table.lines[is_doubtful].tolist())
    return main.take(np.flatnonzero(~is_doubtful))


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
        train_groups[title] = replace(ours, codes=both.codes[: len(ours)], names=both.names)
        test_groups[title] = replace(theirs, codes=both.codes[len(ours) :], names=both.names)
    return replace(train, groups=train_groups), replace(test, groups=test_groups)


def training_dataset(
    source: Source, spec: DataConfig, layout: Layout | None = None, survey: Survey | None = None
) -> Dataset:
    """A source as data to train on. `layout` is that of a model which is to be trained further."""
    dataset = assemble(source, spec, layout, survey=survey, refits_classes=True)
    task, y = task_of(dataset.layout), dataset.train.y
    if task.has_label and (y == y[0]).all():
        what = "class. A classifier" if task.has_classes else "value of the label. A model"
        raise InputError(f"The training rows of {dataset.name} hold only one {what} needs two or more.")
    for strata in task.strata(y):
        warn_of_giveaways(dataset, strata)
    if task.has_classes:
        warn_of_codes(dataset)
    return dataset


def load_dataset(spec: DataConfig) -> Dataset:
    """Read the data that `spec` names, to train on."""
    return training_dataset(load_source(spec), spec)
