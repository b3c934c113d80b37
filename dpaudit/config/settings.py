"""All options as flat keys, the way flags, config files and Python keywords give them."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Self, TypeVar, Union, cast, get_args, get_origin

from pydantic import ValidationError, ValidationInfo, model_validator

from dpaudit.config.commands import (
    AccountOptions,
    AttackOptions,
    AuditOptions,
    BaselineOptions,
    BudgetOptions,
    CanaryOptions,
    DisparityOptions,
    ExposureOptions,
    GateOptions,
    HidingOptions,
    MembershipOptions,
    PredictionOptions,
    PretrainOptions,
    RunOptions,
    SaveOptions,
    ScoringOptions,
    ScriptOptions,
    SearchOptions,
    SweepOptions,
)
from dpaudit.config.files import read_mapping
from dpaudit.config.options import Options
from dpaudit.config.run import (
    ColumnOptions,
    DataConfig,
    DataOptions,
    DecisionOptions,
    ModelConfig,
    OwnCode,
    PrivacyConfig,
    RecipeOptions,
    RemedyOptions,
    RunConfig,
    Runtime,
    SourceOptions,
    SpeedOptions,
    SyntheticOptions,
    TrainingConfig,
    UserOptions,
    WorkerOptions,
)
from dpaudit.errors import InputError, listing, suggest

# Options that exclude each other. One given as a flag replaces any of its rivals in the config.
RIVALS = (
    ("sigma", "epsilon", "no_privacy"),
    ("epochs", "steps"),
    ("twin", "baseline"),
    ("user", "simulate_users"),
    ("threshold", "top_share"),
)
# Options that can name code to run.
CODE_OPTIONS = ("arch", "loss", "optimizer")
# Options that name something to read.
INPUT_PATHS = (
    "data",
    "test_data",
    "metadata",
    "public_data",
    "init",
    "backbone",
    "baseline",
    "predictions",
    "policy",
    "against",
    "account",
)

Group = TypeVar("Group", bound=Options)


class Settings(
    DataOptions,
    ModelConfig,
    PrivacyConfig,
    RecipeOptions,
    RemedyOptions,
    SaveOptions,
    AccountOptions,
    BaselineOptions,
    DisparityOptions,
    PredictionOptions,
    ScoringOptions,
    AttackOptions,
    PretrainOptions,
    SearchOptions,
    SweepOptions,
    MembershipOptions,
    CanaryOptions,
    ScriptOptions,
    ExposureOptions,
    BudgetOptions,
    SpeedOptions,
    WorkerOptions,
    AuditOptions,
    GateOptions,
    HidingOptions,
    RunOptions,
):
    """All options of all commands, so that one config file can serve a whole pipeline."""

    _flags: frozenset[str] = frozenset()
    _objects: Mapping[str, Any] = {}

    @model_validator(mode="after")
    def _refuse_rivals(self, info: ValidationInfo) -> Self:
        # `budget random-init` alone takes both σ and ε, and answers with δ.
        for rivals in RIVALS[1:] if info.context == "random-init" else RIVALS:
            chosen = ["--" + name.replace("_", "-") for name in rivals if getattr(self, name)]
            if len(chosen) > 1:
                raise ValueError(f"{' and '.join(chosen)} exclude each other; give only one")
        if self.personal_heads and not self.has_users:
            raise ValueError("--personal-heads needs --user or --simulate-users")
        return self

    @model_validator(mode="after")
    def _refuse_what_the_task_lacks(self) -> Self:
        if self.task == "next-token" and (self.label or self.loss):
            flag = "--label" if self.label else "--loss"
            raise ValueError(f"{flag} has no meaning for --task next-token, which predicts the text's own tokens")
        if len(self.label) > 1 and self.task != "multi-label":
            advice = ", or pass --task multi-label to predict them all"
            if self.task == "regression":
                advice = ", since a model predicts one amount"
            raise ValueError(f"--label names {listing(self.label)}. Give one{advice}")
        if self.task == "multi-label" and len(self.label) == 1 and "," in self.label[0]:
            raise ValueError("--label takes one column. Repeat it for each, as in --label flu --label asthma")
        if self.task == "regression" and self.loss == "cross-entropy":
            raise ValueError("--loss cross-entropy has no meaning for --task regression, whose default suits amounts")
        return self

    def given(self, *names: str) -> bool:
        """Whether the user set any of these options."""
        return not self.model_fields_set.isdisjoint(names)

    @property
    def flags(self) -> frozenset[str]:
        """The options given for this very call, as opposed to a config that many commands share."""
        return self._flags

    @property
    def objects(self) -> Mapping[str, Any]:
        """The loss, optimizer or trainer that a Python caller gave, with a `token` that no other call has."""
        return self._objects

    def holding(self, objects: Mapping[str, Any]) -> Self:
        """A copy with these `objects`."""
        copy = self.model_copy()
        copy._objects = {"token": secrets.token_hex(), **objects} if objects else {}
        return copy

    def inputs_read(self) -> list[str]:
        """The paths that these options name to read."""
        paths = [getattr(self, name) for name in INPUT_PATHS]
        paths += [(getattr(self, name) or "").rpartition(":")[0] for name in CODE_OPTIONS]
        return [path for path in paths if path]

    def section(self, group: type[Group]) -> Group:
        """The options of one group, which remembers those that the user set."""
        names = [name for name in group.model_fields if name in Settings.model_fields]
        values = {name: getattr(self, name) for name in names}
        return cast(Group, group.model_construct(self.model_fields_set & set(names), **values))

    def run_config(self) -> RunConfig:
        """The run that these options describe."""
        named = {name: value for name in ("loss", "optimizer") if ":" in (value := getattr(self, name) or "")}
        states_loss = bool(self.loss or self.class_weight or "loss" in self.objects)
        code = OwnCode(**named | dict(self.objects), states_loss=states_loss)
        config = RunConfig(
            data=self.section(DataConfig),
            model=self.section(ModelConfig),
            privacy=self.section(PrivacyConfig),
            training=self.section(TrainingConfig),
            decision=self.section(DecisionOptions),
            seed=self.seed,
            code=code,
            runtime=self.section(Runtime),
            is_charged=self.account is not None,
        )
        return config.with_options(optimizer="own") if code.optimizer else config


# The groups that help and the reference page show, titled by their docstrings.
PANELS: tuple[type[Options], ...] = (
    SourceOptions,
    ColumnOptions,
    UserOptions,
    *Settings.__bases__[1:],
)


@dataclass(frozen=True)
class Described:
    """`key` is the config key and the Python keyword. A `metavar` of None means that there is no flag."""

    key: str
    metavar: str | None
    help: str
    default: str | None
    annotation: Any
    panel: str

    @property
    def flag(self) -> str:
        """Its name on the command line."""
        return flag_of(self.key)

    @property
    def repeats(self) -> bool:
        """Whether its flag can be given several times."""
        return _is_collection(self.annotation)


def _is_collection(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return _is_collection(get_args(annotation)[0])
    return origin in (list, dict)


def flag_of(key: str) -> str:
    """The flag of a config key."""
    return "--" + key.replace("_", "-")


@cache
def describe_option(name: str) -> Described:
    """The field of `Settings` with this name."""
    field = Settings.model_fields[name]
    extra: Any = field.json_schema_extra
    is_plain = isinstance(field.default, str | int | float) and not isinstance(field.default, bool)
    return Described(
        key=field.alias or name,
        metavar=extra["metavar"],
        help=field.description or "",
        default=str(field.default) if is_plain else None,
        annotation=field.annotation,
        panel=next(panel.__doc__ or "" for panel in PANELS if name in panel.model_fields),
    )


_MOST_PROBLEMS = 5


def build_settings(flags: Mapping[str, Any], config: str | Path | None = None, kind: str | None = None) -> Settings:
    """Validate `flags` on top of the config file. A value of None means that it was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    stored = _read_config(Path(config), given) if config is not None else {}
    try:
        settings = Settings.model_validate(stored | given, context=kind)
    except ValidationError as error:
        problems = [_explain(problem, given, config) for problem in error.errors()[:_MOST_PROBLEMS]]
        if error.error_count() > _MOST_PROBLEMS:
            problems.append(f"There are {error.error_count() - _MOST_PROBLEMS:,} more problems.")
        raise InputError(" ".join(dict.fromkeys(problems))) from None
    settings._flags = frozenset(given)
    return settings


def _read_config(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    # A config that is not Unicode was most likely saved as its table was.
    stored = read_mapping(path, likely_encoding=flags.get("encoding"))
    if not stored:
        raise InputError(f"The config {path} is empty. Add options to it, or leave it out.")
    # A key with no value is harmless only where the default is also nothing.
    optional = {name for name, field in Settings.model_fields.items() if field.default in (None, [], {})}
    stored = {key: value for key, value in stored.items() if value is not None or key not in optional}
    refuse_code(
        {key: value for key, value in stored.items() if key not in CODE_OPTIONS or key not in flags},
        path,
        flags.get("trust"),
    )
    stored = without_rivals(stored, flags)
    for key in INPUT_PATHS:
        value = stored.get(key)
        if not isinstance(value, str) or not value.strip() or value.startswith("~"):
            continue
        is_here, is_beside = os.path.exists(value), os.path.exists(path.parent / value)
        # A config's account must be the same one from any folder, also before its first run.
        if (is_beside or not is_here) if key == "account" else (is_beside and not is_here):
            stored[key] = str(path.parent / value)
    return stored


def refuse_code(values: Mapping[str, Any], where: object, trust: object) -> None:
    """Only the command line can ask for code to run."""
    if "trust" in values:
        raise InputError(f"{where} sets `trust`, which a file cannot grant. Pass --trust on the command line.")
    for name in CODE_OPTIONS:
        if ":" in str(values.get(name, "")) and not trust:
            raise InputError(
                f"{where} names code to run ({name}: {values[name]}). Pass that --{name} yourself, or --trust."
            )


def without_rivals(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, less the options that `overrides` would exclude."""
    beaten = {name for rivals in RIVALS if any(overrides.get(name) for name in rivals) for name in rivals}
    return {key: value for key, value in values.items() if key not in beaten}


def _keys(options: type[Settings] | type[SyntheticOptions]) -> list[str]:
    return [field.alias or name for name, field in options.model_fields.items()]


def _explain(problem: Any, flags: Mapping[str, Any], config: str | Path | None) -> str:
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    location = problem["loc"]
    if not location:
        return f"{message}."
    from_flag = location[0] in flags
    if problem["type"] == "extra_forbidden":
        known = _keys(Settings if len(location) == 1 else SyntheticOptions)
        where = "Unknown option" if from_flag else f"{config} has an unknown key"
        return f"{where} {location[-1]!r}. {suggest(str(location[-1]), known)}"
    key = ".".join(part for part in location if isinstance(part, str))
    name = "--" + location[0].replace("_", "-") if from_flag else f"{key} in {config}"
    if problem["type"] == "missing":
        message = "it has too few values"
    return f"Bad value {str(problem['input'])[:60]!r} for {name}: {message}."
