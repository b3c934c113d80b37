"""Rows that belong to users: dealing them to simulated ones, and splitting without straddling."""

from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column, concatenate
from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.data.splits import HELD_OUT, draws, is_by_position, share_of_each, stratified_split, user_keys
from dpaudit.errors import InputError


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


def split_users(source: Source, spec: DataSpec, split: bool) -> tuple[Part, Part]:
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
        raise InputError(f"{spec.data} has no user column {spec.user!r}. For images, use --simulate-users.")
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


def _held_out(main: Part, users: Column, spec: DataSpec, at_positions: bool) -> np.ndarray:
    share, seed = spec.test_fraction, spec.split_seed
    if at_positions and spec.personal_heads:
        return np.isin(np.arange(len(main)), stratified_split(users.codes, share, seed)[1])
    if at_positions:
        return np.isin(users.codes, stratified_split(np.zeros(len(users.names), int), share, seed)[1])
    if spec.personal_heads:
        assert main.keys is not None
        return share_of_each(users.codes, share, draws(main.keys, seed, HELD_OUT))
    return draws(user_keys(users), seed, HELD_OUT) < share
