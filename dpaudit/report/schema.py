"""The JSON Schema of every command's result."""

from typing import Any

from pydantic.json_schema import models_json_schema

from dpaudit.audits.budget import BudgetResult
from dpaudit.audits.canary import CanaryResult
from dpaudit.audits.disparity import DisparityResult
from dpaudit.audits.exposure import ExposureResult
from dpaudit.audits.fnr import FnrResult
from dpaudit.audits.full import AuditResult
from dpaudit.audits.membership import MembershipResult
from dpaudit.audits.pretrain import PretrainResult
from dpaudit.audits.results import Result
from dpaudit.audits.robustness import AttackResult
from dpaudit.audits.sweep import SweepResult
from dpaudit.audits.train import TrainResult

RESULTS: tuple[type[Result], ...] = (
    TrainResult,
    DisparityResult,
    FnrResult,
    AttackResult,
    PretrainResult,
    AuditResult,
    SweepResult,
    MembershipResult,
    CanaryResult,
    ExposureResult,
    BudgetResult,
)


def result_schema() -> dict[str, Any]:
    references, schema = models_json_schema([(result, "validation") for result in RESULTS])
    for definition in schema["$defs"].values():
        for field in definition["properties"].values():
            field.pop("title", None)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A dpaudit result",
        "required": ["schema_version", "command", "warnings", "privacy"],
        "oneOf": list(references.values()),
        **schema,
    }
