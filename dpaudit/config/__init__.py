"""Every option, declared once, and the ways to set it."""

from dpaudit.config.audit_options import (
    AttackOptions,
    AuditOptions,
    BaselineOptions,
    DisparityOptions,
    ExecutorOptions,
    GateOptions,
    PredictionOptions,
    PretrainOptions,
    RunOptions,
    SearchOptions,
    SweepOptions,
)
from dpaudit.config.data_options import ColumnOptions, DataOptions, SourceOptions, SyntheticOptions, UserOptions
from dpaudit.config.declaring import Options
from dpaudit.config.loading import build_settings
from dpaudit.config.privacy_options import (
    BudgetOptions,
    CanaryOptions,
    ExposureOptions,
    MembershipOptions,
    ScriptOptions,
)
from dpaudit.config.settings import PANELS, Settings
from dpaudit.config.training_options import ModelOptions, PrivacyOptions, RecipeOptions, RemedyOptions, SaveOptions

__all__ = [
    "PANELS",
    "AttackOptions",
    "AuditOptions",
    "BaselineOptions",
    "BudgetOptions",
    "CanaryOptions",
    "ColumnOptions",
    "DataOptions",
    "DisparityOptions",
    "ExecutorOptions",
    "ExposureOptions",
    "GateOptions",
    "MembershipOptions",
    "ModelOptions",
    "Options",
    "PredictionOptions",
    "PretrainOptions",
    "PrivacyOptions",
    "RecipeOptions",
    "RemedyOptions",
    "RunOptions",
    "SaveOptions",
    "ScriptOptions",
    "SearchOptions",
    "Settings",
    "SourceOptions",
    "SweepOptions",
    "SyntheticOptions",
    "UserOptions",
    "build_settings",
]
