"""`scaffold`: a config, a policy and an account to start from, with a guess at what each column is for.

The files hold column names and options, and no value or count from the rows.
"""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from dpaudit import notices
from dpaudit.audits.account import account_for
from dpaudit.config.run import DataConfig
from dpaudit.config.settings import Settings
from dpaudit.data.diagnostics import FEW_REPEATS, is_code, names_identifier, names_person, repeats
from dpaudit.data.loading import is_builtin, is_table, load_dataset, read_source
from dpaudit.data.table import Table, header_key
from dpaudit.data.table_files import read_table
from dpaudit.engine.mechanism import DEFAULT_EPSILON
from dpaudit.errors import InputError, listing
from dpaudit.files import printable, write_atomically
from dpaudit.gate.policy_file import read_policy
from dpaudit.privacy.account import Account
from dpaudit.privacy.charging import Price, largest_epsilon, rounded_down
from dpaudit.privacy.statement import USUAL_DELTA, Privacy
from dpaudit.results import Result
from dpaudit.studies.retraining import SPREAD_RUNS
from dpaudit.tasks import CLASSIFICATION, TASKS
from dpaudit.tasks.base import Task
from dpaudit.tasks.classes import looks_like_amounts

_LABELS = ("label", "target", "y", "class", "outcome", "category", "intent")
_GROUPS = re.compile(
    r"(?i)(^|[\s_.-])(sex|gender|race|ethnicity|ethnic|age|religion|disability|nationality)($|[\s_.-])"
)
_FEW_VALUES = 20
_WORDS_OF_TEXT = 4
_QUARTILES = 4
_HOW_WRITTEN = ("columns", "separator", "decimal", "encoding", "sheet", "keep_case")


class ScaffoldResult(Result):
    """The answer of `scaffold`."""

    command: Literal["scaffold"] = "scaffold"
    config: str
    policy: str
    account: str
    cap: float | None
    epsilon: float  # Of each run by the config.
    audit_runs: int  # The private models that an audit by the config trains.
    audit_total: float  # With what that audit reserves. It usually pays a little less.
    guesses: list[str]  # What the user should check.
    shows_private_data: ClassVar[bool] = False


def scaffold(settings: Settings) -> ScaffoldResult:
    """Look at the data, and write the files. Only the account may exist already, and then it is kept."""
    spec, folder = settings.section(DataConfig), settings.out
    account = settings.account or os.path.join(folder or "", "account.json")
    config, policy = (os.path.join(folder or "", name) for name in ("config.yaml", "policy.yaml"))
    if not spec.names_data or spec.data == "-":
        raise InputError("Name the data to start from with --data FILE.")
    if existing := [path for path in (config, policy) if os.path.lexists(path)]:
        raise InputError(f"{existing[0]} exists already. Move it, or name another folder with --out.")
    roles = _roles(spec)
    has_groups = bool(roles.groups if roles else read_source(spec.data, spec).main.groups)
    opened = account_for(settings.replace(account=account), may_open=True)
    write_atomically(policy, _policy(has_groups, roles, TASKS[roles.task if roles else spec.task]).encode())
    runs = SPREAD_RUNS if read_policy(policy).needs_spread else 1
    price = _affordable(opened, runs)
    write_atomically(config, _config(spec, roles, config, account, price.epsilon).encode())
    return ScaffoldResult(
        config=config,
        policy=policy,
        account=account,
        cap=opened.cap,
        epsilon=price.epsilon,
        audit_runs=runs,
        audit_total=opened.total([price.reservation_in(opened, "audit")] * runs).epsilon,
        guesses=_guesses(spec, roles),
        privacy=Privacy.unknown("nothing was trained"),
    )


def _affordable(account: Account, runs: int) -> Price:
    """The usual ε, or one at which the cap holds two audits of so many runs, since a first model is seldom the last."""
    usual = Price(DEFAULT_EPSILON, USUAL_DELTA)
    fitting = rounded_down(largest_epsilon(account, usual, 2 * runs), figures=2) if account.cap else 0
    return usual._replace(epsilon=fitting) if 0 < fitting < usual.epsilon else usual


@dataclass(frozen=True)
class _Roles:
    """`binned` are the groups that hold numbers, and `codes` the numbers that stand for categories."""

    labels: list[str]
    task: str
    has_two_classes: bool
    groups: list[str]
    binned: list[str]
    dropped: list[str]
    codes: list[str]
    user: str | None
    text: str | None
    rejected: tuple[str, ...] = ()  # A note on each guess with which the table would not load.


def _roles(spec: DataConfig) -> _Roles | None:
    if not is_table(spec.data):
        return None
    with notices.collect() as warnings:
        table = read_table(spec.data, spec, [*spec.label, *spec.group])
    if any(each.code == "header-like-data" for each in warnings):
        raise InputError(
            f"The first line of {spec.data} looks like a record, which must stay out of a config. Pass --columns."
        )
    if not (spec.first_label or spec.columns) and any(name in column.names for name, column in table.columns.items()):
        raise InputError(
            f"The first line of {spec.data} may be a record, which must stay out of a config: one of its cells comes "
            "again below. If it is a header, pass --label; if not, pass --columns."
        )
    notices.repeat(warnings)
    return _usable(_guess_roles(table, spec), spec)


def _guess_roles(table: Table, spec: DataConfig) -> _Roles:
    """What each column seems to be for. Whatever `spec` states is kept."""
    has_label = TASKS[spec.task].has_label
    labels = [table.find(name, "--label") for name in spec.label] or ([_label(table)] if has_label else [])
    others = [name for name in table.columns if name not in labels]
    groups = [table.find(name, "--group") for name in spec.group] or [name for name in others if _GROUPS.search(name)]
    binned = [name for name in groups if _distinct(table, name) > _FEW_VALUES and not table.parse(name)[1].any()]
    named = [name for name in others if (names_identifier(name) or names_person(name)) and name not in groups]
    codes = [name for name in named if is_code(name, table.columns[name])]
    identifiers = [name for name in named if name not in codes]
    user = table.find(spec.user, "--user") if spec.user else _user(table, others, groups)
    texts = [name for name in others if name not in identifiers and _is_text(table, name)]
    return _Roles(
        labels=labels,
        task="regression"
        if "task" not in spec.model_fields_set and looks_like_amounts(table, labels[0])
        else spec.task,
        has_two_classes=has_label and _distinct(table, labels[0]) == 2,
        groups=groups,
        binned=binned,
        dropped=[name for name in identifiers if name != user] + texts[1:],
        codes=[name for name in codes if name != user and not table.parse(name)[1].any()],
        user=user,
        text=next(iter(texts), None),
    )


def _label(table: Table) -> str:
    by_key = {header_key(name): name for name in table.columns}
    named = [by_key[key] for key in _LABELS if key in by_key]
    with_classes = [
        name for name in table.columns if 2 <= _distinct(table, name) <= _FEW_VALUES and not _GROUPS.search(name)
    ]
    if not named and not with_classes:
        raise InputError(
            f"No column of {table.name} looks like classes. Name one of {listing(table.columns, 20)} with --label."
        )
    if named:
        return named[0]
    likely = [name for name in with_classes if not names_identifier(name)]
    return (likely or with_classes)[-1]


def _user(table: Table, others: list[str], groups: list[str]) -> str | None:
    """A column that is named after people comes first. Then the one with the most values, as stores hold customers."""
    repeating = [
        name for name in others if name not in groups and len(repeats(name, table.columns[name])) >= FEW_REPEATS
    ]
    return max(repeating, key=lambda name: (names_person(name), _distinct(table, name)), default=None)


def _is_text(table: Table, name: str) -> bool:
    values = table.columns[name].names
    if len(values) <= len(table) / 2:
        return False
    words = [len(value.split()) for value in values[:1000]]
    return bool(np.mean(words) >= _WORDS_OF_TEXT)


def _distinct(table: Table, name: str) -> int:
    return len({value.strip().casefold() for value in table.columns[name].names} - {""})


def _usable(roles: _Roles, spec: DataConfig) -> _Roles:
    """The guesses with which the table loads, so that none is written that `train` would refuse.

    If it cannot be loaded even without them, that is an error.
    """
    if _refusal(roles, spec) is None:
        return roles
    # Take back all that was guessed, and then try each guess in turn.
    groups = [] if spec.group else roles.groups
    user = None if spec.user else roles.user
    kept = replace(roles, groups=[name for name in roles.groups if name not in groups], codes=[])
    if user:
        kept = replace(kept, user=None, dropped=[*kept.dropped, user])
    if refusal := _refusal(kept, spec):
        raise InputError(refusal)

    def attempt(role: str, name: str, trial: _Roles) -> _Roles:
        if _refusal(trial, spec) is None:
            return trial
        # The refusal may quote a value, so the user is told how to see it.
        note = f"{name!r} could not be used as {role}. `dpaudit train` says why, if you add it to the config."
        return replace(kept, rejected=(*kept.rejected, note))

    for name in groups:
        kept = attempt("a group", name, replace(kept, groups=[*kept.groups, name]))
    for name in roles.codes:
        kept = attempt("a code", name, replace(kept, codes=[*kept.codes, name]))
    if user:
        kept = attempt("the user", user, replace(kept, user=user, dropped=roles.dropped))
    return replace(kept, binned=[name for name in roles.binned if name in kept.groups])


def _refusal(roles: _Roles, spec: DataConfig) -> str | None:
    """Why the table does not load with these roles, if it does not."""
    bins = {name: [_QUARTILES] for name in roles.binned if name in roles.groups}
    columns = {"group": roles.groups, "bin": bins, "drop": roles.dropped, "categorical": roles.codes}
    try:
        with notices.ignored():
            load_dataset(spec.replace(label=roles.labels, task=roles.task, text=roles.text, user=roles.user, **columns))
    except InputError as error:
        return str(error)
    return None


def _config(spec: DataConfig, roles: _Roles | None, path: str, account: str, epsilon: float) -> str:
    def located(name: str) -> str:
        return _quoted(name if is_builtin(name) or os.path.isabs(name) else os.path.relpath(name, Path(path).parent))

    lines = [
        f"# dpaudit audit --config {printable(path)} --out model.pt --report audit.html",
        f"data: {located(spec.data)}",
    ]
    if spec.test_data:
        lines.append(f"test_data: {located(spec.test_data)}")
    else:
        lines.append("# test_data: test.csv  # Without test rows, about a fifth is held out.")
    lines += [f"{name}: {_quoted(getattr(spec, name))}" for name in _HOW_WRITTEN if name in spec.model_fields_set]
    if roles:
        lines += _column_lines(roles)
    else:  # Of arrays and images, only what the user has named.
        lines += [
            f"{name}: {_quoted(getattr(spec, name))}"
            for name in ("group", "user", "task")
            if name in spec.model_fields_set
        ]
    lines += [
        "",
        f"epsilon: {epsilon:g}  # Of each run. Lower is more private.",
        *["# balance: true  # Aim at equal accuracy across the classes."]
        * TASKS[roles.task if roles else spec.task].has_classes,
        "# seeds: 3  # Judge the recipe over several runs, which makes the verdict steadier.",
        "# min_cell: 10  # Hide slices with fewer rows from reports.",
        "policy: policy.yaml",
        f"account: {located(account)}  # Every private run adds to its total, also each of a sweep's many.",
    ]
    return "\n".join(lines) + "\n"


def _column_lines(roles: _Roles) -> list[str]:
    if not TASKS[roles.task].has_label:
        return _text_lines(roles)
    lines = [f"label: {_quoted(roles.labels if roles.labels[1:] else roles.labels[0])}  # What to predict."]
    if TASKS[roles.task] is not CLASSIFICATION:
        lines.append(f"task: {roles.task}")
    lines.append(f"group: {_quoted(roles.groups)}  # Whose figures are compared. They are inputs too, unless dropped.")
    if roles.binned:
        lines.append(
            f"bin: {_quoted(dict.fromkeys(roles.binned, _QUARTILES))}  # Into quartiles. A list gives edges instead."
        )
    lines.append(f"drop: {_quoted(roles.dropped)}  # Columns that the model must not see.")
    if roles.codes:
        lines.append(f"categorical: {_quoted(roles.codes)}  # Numbers that are codes, and not amounts.")
    if roles.text:
        lines.append(f"text: {_quoted(roles.text)}  # Free text, which a frozen encoder embeds.")
    if roles.user:
        lines.append(f"user: {_quoted(roles.user)}  # It repeats, so ε is to protect all rows of each together.")
    return [
        *lines,
        "# Ranges and categories are learnt with noise. Declaring those that are public knowledge is free:",
        "# ranges: {COLUMN: [LOW, HIGH]}",
        "# categories: {COLUMN: [FIRST, SECOND]}",
    ]


def _text_lines(roles: _Roles) -> list[str]:
    """A language model sees no column but the text."""
    lines = [
        f"task: {roles.task}",
        f"text: {_quoted(roles.text)}  # What to learn.",
        "backbone: distilbert/distilgpt2  # The language model to fine-tune.",
        "tune: lora",
        f"group: {_quoted(roles.groups)}  # Whose figures are compared.",
    ]
    if roles.binned:
        lines.append(f"bin: {_quoted(dict.fromkeys(roles.binned, _QUARTILES))}")
    return [*lines, f"user: {_quoted(roles.user)}"] if roles.user else lines


def _policy(has_groups: bool, roles: _Roles | None, task: Task) -> str:
    lines = [
        "# Each limit is an example, and none comes from your data. Set your own.",
        "max_epsilon: 3",
        "# max_total_epsilon: 10  # Of all runs in the account.",
        "forbid_caveats: [seeded, columns-from-data]",
        "min_slice_size: 100  # Smaller slices are listed and left out, since their intervals would decide nothing.",
    ]
    if not task.has_label:
        lines.append(f"min_{'group_' * has_groups}gain: 0  # The loss must be lower than the base model's.")
        return "\n".join([*lines, "# max_perplexity: 30", "# max_privacy_cost: 0.5  # The rise in loss."]) + "\n"
    if not task.has_probabilities:
        lines += [
            "min_r2: 0.3",
            "max_r2_cost: 0.1  # A cost rule trains, and charges, a few more runs.",
            "# These are in the label's own units:",
            "# max_rmse: 100",
            "# max_group_bias: 10",
            "# max_privacy_cost: 10",
        ]
        return "\n".join(lines) + "\n"
    lines += [
        "min_accuracy: 0.70",
        "max_privacy_cost: 0.05  # The accuracy lost to privacy. A cost rule trains, and charges, a few more runs.",
        "max_privacy_cost_gap: 0.15  # How unevenly the classes and groups may bear that loss.",
    ]
    if has_groups:
        lines.append("min_group_accuracy: 0.60")
    if has_groups and roles and roles.has_two_classes:
        lines.append(
            "# min_demographic_parity_ratio: 0.8  # Four fifths. It needs the favourable outcome as `positive`."
        )
    if roles and roles.groups:
        lines += ["# columns:", f"#   {_quoted(roles.groups[0])}: {{max_group_gap: 0.1}}"]
    return "\n".join([*lines, "# slices:", "#   COLUMN=VALUE: {min_accuracy: 0.8}"]) + "\n"


def _guesses(spec: DataConfig, roles: _Roles | None) -> list[str]:
    if roles is None:
        return []
    guessed = {
        "The label": None if spec.first_label else next(iter(roles.labels), None),
        "The task": None if roles.task == spec.task else roles.task,
        "The groups": None if spec.group else roles.groups,
        "Left out": roles.dropped,
        "Codes": roles.codes,
        "The text": roles.text,
        "The user": None if spec.user else roles.user,
    }
    return [f"{role}: {_quoted(value)}" for role, value in guessed.items() if value] + list(roles.rejected)


def _quoted(value: Any) -> str:
    """JSON is YAML too, and keeps any name on one line."""
    return printable(json.dumps(value, ensure_ascii=False))
