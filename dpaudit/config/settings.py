"""All options together."""

import secrets
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ValidationInfo, model_validator

from dpaudit.config.audit_options import (
    AttackOptions,
    AuditOptions,
    BaselineOptions,
    DisparityOptions,
    ExecutorOptions,
    GateOptions,
    HidingOptions,
    PredictionOptions,
    PretrainOptions,
    RunOptions,
    SearchOptions,
    SweepOptions,
)
from dpaudit.config.data_options import ColumnOptions, DataOptions, SourceOptions, UserOptions
from dpaudit.config.declaring import Options
from dpaudit.config.privacy_options import (
    BudgetOptions,
    CanaryOptions,
    ExposureOptions,
    MembershipOptions,
    ScriptOptions,
)
from dpaudit.config.scoring_options import ScoringOptions
from dpaudit.config.training_options import ModelOptions, PrivacyOptions, RecipeOptions, RemedyOptions, SaveOptions

# Options that exclude each other. One given as a flag replaces any of its rivals in the config.
RIVALS = (("sigma", "epsilon", "no_privacy"), ("epochs", "steps"), ("twin", "baseline"), ("user", "simulate_users"))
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
)


class Settings(
    DataOptions,
    ModelOptions,
    PrivacyOptions,
    RecipeOptions,
    RemedyOptions,
    SaveOptions,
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
    ExecutorOptions,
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

    def replace(self, **changes: Any) -> Self:
        """A copy in which these options count as set."""
        return self.model_copy(update=changes)


# The groups that help and the reference page show, titled by their docstrings.
PANELS: tuple[type[Options], ...] = (
    SourceOptions,
    ColumnOptions,
    UserOptions,
    *Settings.__bases__[1:],
)
