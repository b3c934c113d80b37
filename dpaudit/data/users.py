"""Rows that belong to users: dealing them to simulated ones, and splitting without straddling."""

from dataclasses import replace

import numpy as np

from dpaudit.config import DataOptions
from dpaudit.data.column import Column, concatenate
from dpaudit.data.dataset import Part, Source
from dpaudit.data.splits import stratified_split
from dpaudit.errors import InputError, listing


def deal(part: Part, classes: list[str], users: int, each: int, seed: list[int]) -> Part:
    """Give each user `each` classes, and share every class's rows evenly among its holders."""
    if each > len(classes) or users * each < len(classes):
        raise InputError(f"{users:,} users with {each} classes each cannot hold these {len(classes)} classes.")
    # The first class goes round in turn, so that every class has a holder. Both splits get the same hands.
    order = np.random.default_rng(seed[:1]).random((users, len(classes)))
    for turn in range(-(-len(classes) // users)):
        order[np.arange(users), (np.arange(users) + turn * users) % len(classes)] = -1
    hands = order.argsort(1)[:, :each]
    labels, owner, rng = part.labels.lookup(classes, True), np.zeros(len(part), np.int32), np.random.default_rng(seed)
    for label in range(len(classes)):
        rows = rng.permutation(np.flatnonzero(labels == label))
        owner[rows] = np.resize(rng.permutation(np.flatnonzero((hands == label).any(1))), len(rows))
    return replace(part, users=Column(owner, tuple(map(str, range(users)))))


def split_users(source: Source, options: DataOptions, split: bool, notes: list[str]) -> tuple[Part, Part]:
    """A shared model is tested on users that it never saw. Personal heads need each user on both sides."""
    main, test = source.main, source.test
    if options.simulate_users:
        if options.simulate_users > len(main):
            raise InputError(f"--simulate-users is above the {len(main):,} rows there are. Lower it.")
        classes = list(concatenate([main.labels, *([test.labels] if test else [])]).names)
        arguments = (classes, options.simulate_users, options.classes_per_user)
        main = deal(main, *arguments, [options.split_seed, 20])
        test = test and deal(test, *arguments, [options.split_seed, 21])
    if main.users is None:
        raise InputError(f"{options.data} has no user column {options.user!r}. For images, use --simulate-users.")
    if test is None and not split:
        return main.take(np.arange(0)), main
    if test is None and options.personal_heads:
        kept, held = stratified_split(main.users.codes, options.test_fraction, options.split_seed)
        return main.take(kept), main.take(held)
    if test is None:
        _, held = stratified_split(np.zeros(len(main.users.names), int), options.test_fraction, options.split_seed)
        is_held = np.isin(main.users.codes, held)
        return main.take(np.flatnonzero(~is_held)), main.take(np.flatnonzero(is_held))
    assert test.users is not None
    users = test.users
    known = users.lookup(main.users.present()) >= 0
    if options.personal_heads and not known.all():
        notes.append(f"{(~known).sum():,} test rows were left out: their users have no training rows, and so no head.")
        test = test.take(np.flatnonzero(known))
    elif known.any() and not options.personal_heads and not options.simulate_users:
        notes.append(
            f"These users are in both the training and the test rows, which flatters accuracy on new users: "
            f"{listing(users.take(known).present(), 3)}."
        )
    return main, test
