"""Writing the two files. They hold column names and options, and no value or count from the rows."""

import json
import os
from pathlib import Path
from typing import Any

from dpaudit import notices
from dpaudit.audits.scaffold.result import ScaffoldResult
from dpaudit.audits.scaffold.roles import Roles, guess_roles
from dpaudit.audits.scaffold.trial import QUARTILES, tried
from dpaudit.data.sources import is_builtin, is_table, read_source
from dpaudit.data.spec import DataSpec
from dpaudit.data.table_reader import read_table
from dpaudit.errors import InputError
from dpaudit.files import write_atomically
from dpaudit.privacy.statement import Privacy
from dpaudit.text import printable

_HOW_WRITTEN = ("columns", "separator", "decimal", "encoding", "sheet", "keep_case")


def paths_in(folder: str | None) -> list[str]:
    """Where the config and the policy go."""
    return [os.path.join(folder or "", name) for name in ("config.yaml", "policy.yaml")]


def scaffold(spec: DataSpec, folder: str | None) -> ScaffoldResult:
    """Look at the data, and write both files. Neither may exist yet."""
    config, policy = paths_in(folder)
    if not spec.names_data or spec.data == "-":
        raise InputError("Name the data to start from with --data FILE.")
    if existing := [path for path in (config, policy) if os.path.lexists(path)]:
        raise InputError(f"{existing[0]} exists already. Move it, or name another folder with --out.")
    roles = _roles(spec)
    has_groups = bool(roles.groups if roles else read_source(spec.data, spec).main.groups)
    write_atomically(config, _config(spec, roles, config).encode())
    write_atomically(policy, _policy(has_groups, bool(roles and roles.has_two_classes), roles).encode())
    privacy = Privacy.unknown("nothing was trained")
    return ScaffoldResult(config=config, policy=policy, guesses=_guesses(spec, roles), privacy=privacy)


def _roles(spec: DataSpec) -> Roles | None:
    if not is_table(spec.data):
        return None
    with notices.collect() as warnings:
        table = read_table(spec.data, spec, [*filter(None, [spec.label]), *spec.group])
    if any(each.code == "header-like-data" for each in warnings):
        raise InputError(
            f"The first line of {spec.data} looks like a record, which must stay out of a config. Pass --columns."
        )
    if not (spec.label or spec.columns) and any(name in column.names for name, column in table.columns.items()):
        raise InputError(
            f"The first line of {spec.data} may be a record, which must stay out of a config: one of its cells comes "
            "again below. If it is a header, pass --label; if not, pass --columns."
        )
    notices.repeat(warnings)
    return tried(guess_roles(table, spec), spec)


def _quoted(value: Any) -> str:
    """JSON is YAML too, and keeps any name on one line."""
    return printable(json.dumps(value, ensure_ascii=False))


def _config(spec: DataSpec, roles: Roles | None, path: str) -> str:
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
        lines += [f"{name}: {_quoted(getattr(spec, name))}" for name in ("group", "user") if getattr(spec, name)]
    lines += [
        "",
        "epsilon: 3  # Lower is more private.",
        "# balance: true  # Aim at equal accuracy across the classes.",
        "# seeds: 3  # Judge the recipe over several runs, which makes the verdict steadier.",
        "# min_cell: 10  # Hide slices with fewer rows from reports.",
        "policy: policy.yaml",
    ]
    return "\n".join(lines) + "\n"


def _column_lines(roles: Roles) -> list[str]:
    lines = [f"label: {_quoted(roles.label)}  # The column to predict."]
    lines.append(f"group: {_quoted(roles.groups)}  # Whose accuracy is compared. They are inputs too, unless dropped.")
    if roles.binned:
        lines.append(
            f"bin: {_quoted(dict.fromkeys(roles.binned, QUARTILES))}  # Into quartiles. A list gives edges instead."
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


def _policy(has_groups: bool, has_two_classes: bool, roles: Roles | None) -> str:
    lines = [
        "# Each limit is an example, and none comes from your data. Set your own.",
        "max_epsilon: 3",
        "forbid_caveats: [seeded, columns-from-data]",
        "min_slice_size: 100  # Smaller slices are listed and left out, since their intervals would decide nothing.",
        "min_accuracy: 0.70",
        "max_privacy_cost: 0.05  # The accuracy lost to privacy. A cost rule trains a few more runs.",
        "max_privacy_cost_gap: 0.15  # How unevenly the classes and groups may bear that loss.",
    ]
    if has_groups:
        lines.append("min_group_accuracy: 0.60")
    if has_groups and has_two_classes:
        lines.append(
            "# min_demographic_parity_ratio: 0.8  # Four fifths. It needs the favourable outcome as `positive`."
        )
    if roles and roles.groups:
        lines += ["# columns:", f"#   {_quoted(roles.groups[0])}: {{max_group_gap: 0.1}}"]
    return "\n".join([*lines, "# slices:", "#   COLUMN=VALUE: {min_accuracy: 0.8}"]) + "\n"


def _guesses(spec: DataSpec, roles: Roles | None) -> list[str]:
    if roles is None:
        return []
    guessed = {
        "The label": None if spec.label else roles.label,
        "The groups": None if spec.group else roles.groups,
        "Left out": roles.dropped,
        "Codes": roles.codes,
        "The text": roles.text,
        "The user": None if spec.user else roles.user,
    }
    return [f"{role}: {_quoted(value)}" for role, value in guessed.items() if value] + list(roles.set_aside)
