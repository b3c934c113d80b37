"""Choosing rows: the held-out split, thinned classes, and rows that belong to users."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.config.run import DataConfig
from dpaudit.data.dataset import Part, Source
from dpaudit.data.names import Column, concatenate, is_date, name_key, value_key
from dpaudit.data.numbers import parse
from dpaudit.data.table import Table, header_key
from dpaudit.data.table_source import is_by_quantile
from dpaudit.data.texts import ShelvedTexts
from dpaudit.errors import InputError, suggest

# Choosing rows: the held-out split, and thinned classes.
#
# A row's side follows from a draw that belongs to it alone, so adding a row moves no other.


# What each draw is for.
HELD_OUT, THINNED, JUDGED, REPORTED = 0, 1, 2, 3


def _hashed(texts: Iterable[str | bytes]) -> np.ndarray:
    digests = bytearray()
    for text in texts:
        encoded = text if isinstance(text, bytes) else text.encode(errors="replace")
        digests += hashlib.blake2b(encoded, digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def _numbered(texts: Iterable[str]) -> np.ndarray:
    """Equal texts get equal numbers. That is quicker than a hash, and enough to tell a file's equal rows."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.uint64)


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every bit of a key changes half of the result's."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _meaning(cell: str) -> str:
    """A cell however it was saved. Of a number only the digits count, which no decimal mark changes."""
    number = parse(cell, ".")
    if number is None:
        number = parse(cell, ",")
    if number is None:
        key = value_key(name_key(cell))
        return "a date" if is_date(cell) else _meaning(key) if key in ("0", "1") else key
    return f"{number:.11e}".partition("e")[0]


def row_keys(part: Part, spec: DataConfig, exact_columns: Iterable[str]) -> np.ndarray:
    """A 64-bit key for each row, from its own contents.

    Rows that training cannot tell apart are numbered, so that they fall on both sides as independent rows would.
    Adding one more of them adds one key, and changes no other. Letter case tells rows apart in `exact_columns`.
    """
    written = part.written_labels or part.labels
    identity = _hashed(written.names)[written.codes]
    meaning = _hashed(map(_meaning, part.labels.names))[part.labels.codes]
    if part.users is not None:
        identity = _mixed(identity) + user_keys(part.users)
    if isinstance(part.features, Table):
        meaning = np.zeros(len(part), np.uint64)  # The label is one of the columns.
        exact = set(map(header_key, exact_columns))
        for title, column in part.features.columns.items():
            name = header_key(title)
            texts = column.names if spec.keep_case or name in exact else (text.strip().lower() for text in column.names)
            numbers = _hashed(texts) if isinstance(column.names, ShelvedTexts) else _numbered(texts)
            identity = _mixed(identity) + numbers[column.codes]
            meaning = meaning + _hashed(f"{name}\0{_meaning(text)}" for text in column.names)[column.codes]
    else:
        # Bytes and floats of one value are one record.
        records = _hashed(record.astype(np.float32).tobytes() for record in part.features)
        identity, meaning = identity + records, meaning + records
        several_labels = part.table.columns if part.has_table and len(part.table.columns) > 1 else {}
        for title, column in several_labels.items():
            identity = _mixed(identity) + _hashed(column.names)[column.codes]
            meaning = meaning + _hashed(f"{header_key(title)}\0{_meaning(text)}" for text in column.names)[column.codes]
        for title, group in part.groups.items():
            if not is_by_quantile(title, spec):
                identity = _mixed(identity) + group.hashes().view(np.uint64)
    return _mixed(meaning) + _ranks_within(identity, np.arange(len(part))).astype(np.uint64)


def user_keys(users: Column) -> np.ndarray:
    """For each row, a key from the name of its user."""
    return users.hashes().view(np.uint64)


def draws(keys: np.ndarray, seed: int, purpose: int) -> np.ndarray:
    """A number from 0 to 1 for each key."""
    return (_mixed(_mixed(keys) ^ _hashed([f"{seed} {purpose}"])) >> 11) * 2.0**-53


def _ranks_within(groups: np.ndarray, order_by: np.ndarray) -> np.ndarray:
    """Each row's place in its group."""
    order = np.lexsort((order_by, groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def share_of_each(groups: np.ndarray, share: float, order_by: np.ndarray) -> np.ndarray:
    """Which rows are in the first `share` of their group. Every group of two or more rows is on both sides."""
    counts = np.bincount(groups)
    quota = np.minimum(np.maximum(np.round(counts * share), 1), counts - 1)
    return _ranks_within(groups, order_by) < quota[groups]


def is_by_position(source: Source, spec: DataConfig) -> bool:
    """A published data set has nothing to hide, so it keeps the split by class that published figures were made on."""
    return source.is_standard or spec.by_position


def _by_position(rows: int, seed: int, stream: int) -> np.ndarray:
    """A random order that depends on the whole file. It uses PCG64's raw bits, which NumPy never changes."""
    return np.random.PCG64([seed, stream]).random_raw(rows)


def stratified_split(labels: np.ndarray, share: float, seed: int, stream: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and held out, with the same share of each class. One row can move many, so it is not private."""
    held = share_of_each(labels, share, _by_position(len(labels), seed, 10 + stream))
    return np.flatnonzero(~held), np.flatnonzero(held)


def thinned(labels: Column, spec: DataConfig, keys: np.ndarray | None) -> np.ndarray:
    """The rows that remain when each named class keeps its share: by each row's own key, or else to the row."""
    kept, seed = np.ones(len(labels.names)), spec.split_seed
    for name, share in spec.thin.items():
        is_named = Column(np.arange(len(kept)), labels.names).match([name], spec.keep_case) == 0
        if not is_named.any():
            raise InputError(f"--thin names the class {name!r}, which the data lacks. {suggest(name, labels.names)}")
        kept[is_named] = share
    if keys is not None:
        return np.flatnonzero(draws(keys, seed, THINNED) < kept[labels.codes])
    ranks = _ranks_within(labels.codes, _by_position(len(labels), seed, 9))
    return np.flatnonzero(ranks < np.round(labels.counts() * kept)[labels.codes])


# Rows that belong to users: dealing them to simulated ones, and splitting without straddling.


def deal(part: Part, classes: list[str], users: int, each: int, seed: list[int]) -> Part:
    """Give each user `each` classes, and share every class's rows evenly among its holders."""
    if each > len(classes) or users * each < len(classes):
        raise InputError(f"{users:,} users with {each} classes each cannot hold these {len(classes)} classes.")
    # The first class goes round in turn, so that every class has a holder. Both splits get the same hands.
    order = np.random.default_rng(seed[:1]).random((users, len(classes)))
    for turn in range(-(-len(classes) // users)):
        order[np.arange(users), (np.arange(users) + turn * users) % len(classes)] = -1
    hands = order.argsort(1)[:, :each]
    labels = part.labels.lookup(classes, keep_case=True)
    owner = np.zeros(len(part), np.int32)
    rng = np.random.default_rng(seed)
    for label in range(len(classes)):
        rows = rng.permutation(np.flatnonzero(labels == label))
        owner[rows] = np.resize(rng.permutation(np.flatnonzero((hands == label).any(1))), len(rows))
    return replace(part, users=Column(owner, tuple(map(str, range(users)))))


def split_users(source: Source, spec: DataConfig, split: bool) -> tuple[Part, Part]:
    """A shared model is tested on users that it never saw. Personal heads need each user on both sides."""
    main, test = source.main, source.test
    if spec.simulate_users:
        if spec.simulate_users > len(main):
            raise InputError(f"--simulate-users is above the {len(main):,} rows there are. Lower it.")
        classes = list(concatenate([main.labels, *([test.labels] if test else [])]).names)
        arguments = (classes, spec.simulate_users, spec.classes_per_user)
        main = deal(main, *arguments, [spec.split_seed, 20])
        test = test and deal(test, *arguments, [spec.split_seed, 21])
    if main.users is None:
        raise InputError(f"{spec.data} has no user column {spec.user!r}. For images, see --image or --simulate-users.")
    if test is None and not split:
        return main.emptied(), main
    if test is None:
        is_held = _held_out(main, main.users, spec, is_by_position(source, spec) or bool(spec.simulate_users))
        return main.take(np.flatnonzero(~is_held)), main.take(np.flatnonzero(is_held))
    assert test.users is not None
    users = test.users
    known = users.lookup(main.users.present()) >= 0
    if spec.personal_heads and not known.all():
        notices.warn("users-without-head", rows=(~known).sum())
        test = test.take(np.flatnonzero(known))
    elif known.any() and not spec.personal_heads and not spec.simulate_users:
        notices.warn("users-in-both-splits", users=users.take(known).present())
    return main, test


def _held_out(main: Part, users: Column, spec: DataConfig, at_positions: bool) -> np.ndarray:
    share, seed = spec.test_fraction, spec.split_seed
    if at_positions and spec.personal_heads:
        return np.isin(np.arange(len(main)), stratified_split(users.codes, share, seed)[1])
    if at_positions:
        return np.isin(users.codes, stratified_split(np.zeros(len(users.names), int), share, seed)[1])
    if spec.personal_heads:
        assert main.keys is not None
        return share_of_each(users.codes, share, draws(main.keys, seed, HELD_OUT))
    return draws(user_keys(users), seed, HELD_OUT) < share
