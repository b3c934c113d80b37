"""The options of the audits, the gate and the output."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dpaudit.config.declaring import Options, option
from dpaudit.config.values import (
    CommaListed,
    Count,
    Distinct,
    Listed,
    Names,
    NonNegative,
    Number,
    OpenShare,
    PathText,
    Positive,
    Seed,
    Share,
    Text,
)


class BaselineOptions(Options):
    """Cost of privacy"""

    twin: bool = option(False, "", "Train a matched non-private twin as the baseline.")
    twin_lr: Positive | None = option(None, "RATE", "The twin's learning rate. By default it is searched for.")
    accept_guess: bool = option(False, "", "Let cost rules pass although the twin's recipe was guessed.")
    baseline: PathText | None = option(None, "MODEL", "A non-private model to compare with.")


class DisparityOptions(Options):
    """Disparity"""

    positive: Text | None = option(
        None, "CLASS", "The positive class: by default the last of two. For the ratio rules, the favourable outcome."
    )
    show_images: Annotated[int, Field(ge=0, le=60)] = option(
        0, "N", "Put up to N images that privacy broke in HTML and picture reports. They are private data."
    )


class PredictionOptions(Options):
    """Predictions in place of a model"""

    predictions: PathText | None = option(None, "FILE", "A table of labels and predictions; - reads stdin.")
    prediction: Text | None = option(None, "COL", "Its column of predicted classes.")
    baseline_prediction: Text | None = option(None, "COL", "Its column of a non-private model's predictions.")
    score: Text | None = option(None, "COL", "Its column of the positive class's probability, for AUC and calibration.")
    baseline_score: Text | None = option(None, "COL", "The same, of the non-private model.")
    threshold: Number | None = option(None, "T", "Predict the positive class from a score or probability of T upward.")


class AttackOptions(Options):
    """Attack"""

    radius: Annotated[list[NonNegative], CommaListed, Distinct] = option(
        [],
        "R",
        "How far an input may move; on tables, a share of each column's range. Repeats; 8/255 is valid.",
    )
    norm: Literal["linf", "l2"] = option("linf", "linf|l2", "The norm that the radius is measured in.")
    strength: Literal["pgd", "strong"] = option("pgd", "pgd|strong", "strong adds APGD, FAB and Square after PGD.")
    attack_steps: Annotated[Count, Field(le=100_000)] = option(20, "N", "PGD steps.")
    attack_rows: Count | None = option(None, "N", "Attack a random sample of this many test rows.")
    hold: Annotated[Names, CommaListed] = option(
        [], "COL", "A column that may not move: its name, or its position from 0. Repeats."
    )
    accuracy_only: bool = option(False, "", "Stop at each record's first failure: faster, but gives no loss.")


class PretrainOptions(Options):
    """Pre-training"""

    public_data: PathText | None = option(
        None, "SOURCE", "Public data with the same inputs, to pre-train or search on."
    )
    public_fraction: OpenShare = option(0.2, "SHARE", "Otherwise, the share of training rows taken as public.")
    shift: Annotated[list[Number], CommaListed, Distinct] = option(
        [], "AMOUNT", "How far the public and the private data are apart. Repeats."
    )
    shift_kind: Literal["rotation", "padding", "noise"] = option(
        "rotation", "KIND", "rotation (in degrees), padding (in pixels) or noise (its standard deviation)."
    )
    scratch_lr: Positive | None = option(None, "RATE", "The scratch arm's learning rate. By default it is tuned.")
    seeds: Annotated[Count, Field(le=1000)] | None = option(
        None,
        "N",
        "Runs of each arm or setting. By default 3; for audit 1, and for compare-pretrain on synthetic data 5.",
    )


class SearchOptions(Options):
    """Searching for a remedy"""

    goal: Literal["worst-slice", "cost-gap", "robustness"] = option(
        "worst-slice", "GOAL", "What to improve: worst-slice, cost-gap or robustness."
    )
    max_accuracy_loss: Share = option(0.05, "SHARE", "The overall accuracy that a remedy may give up.")


class SweepOptions(Options):
    """Sweep"""

    grid: dict[Text, Annotated[list[Any], Listed]] = option(
        {},
        None,
        "For each option to vary, its values. `epsilon: none` is no privacy, and `shift: scratch` no pre-training.",
    )
    methods: dict[Text, dict[Text, Any] | None] = option({}, None, "Named sets of options, each run over the grid.")
    audits: Annotated[list[Literal["disparity", "twin", "fnr", "attack", "membership"]], CommaListed] = option(
        ["disparity"], "NAME", "What to measure: disparity, twin, fnr, attack, membership. Repeats."
    )


class ExecutorOptions(Options):
    """Parallel runs"""

    workers: Annotated[Count, Field(le=256)] = option(1, "N", "Local processes, which share the cores.")
    scheduler: Text | None = option(None, "ADDRESS", "A Dask scheduler whose workers do the runs.")


class AuditOptions(Options):
    """Audit"""

    skip: Annotated[list[Literal["twin", "fnr", "attack"]], CommaListed] = option(
        [], "SECTION", "Leave out twin, fnr or attack. Repeats."
    )
    explain: bool = option(False, "", "Measure whether clipping or noise causes the cost, which trains more models.")
    membership: bool = option(False, "", "Add membership inference, which trains reference models.")
    remedy: bool = option(False, "", "Test remedies at the same ε, as the command of that name does, but save none.")
    against: PathText | None = option(None, "REPORT", "An earlier JSON report; a regression from it fails.")


class GateOptions(Options):
    """Gate"""

    policy: PathText | None = option(None, "FILE", "A YAML file of rules that set the exit code.")
    point_estimates: bool = option(False, "", "Judge rules by estimates instead of whole intervals.")
    max_epsilon: NonNegative | None = option(None, "E", "Short for the policy rule max_epsilon.")
    min_accuracy: Share | None = option(None, "SHARE", "Short for the policy rule min_accuracy.")
    max_gap: Share | None = option(None, "SHARE", "Short for max_class_gap and, with groups, max_group_gap.")
    min_robust_accuracy: Share | None = option(None, "SHARE", "Short for the policy rule min_robust_accuracy.")


class HidingOptions(Options):
    """Small cells"""

    min_cell: Count | None = option(None, "N", "Hide slices of fewer rows, and others that would give them away.")


class RunOptions(Options):
    """Run and output"""

    seed: Seed | None = option(None, "N", "Repeats a run on one machine. Whoever knows it can regenerate the noise.")
    device: Text = option("cpu", "NAME", "cpu, cuda or cuda:N.")
    as_json: bool = Field(
        False, alias="json", description="Print one JSON document.", json_schema_extra={"metavar": ""}
    )
    report: Annotated[list[PathText], Listed, Distinct] = option(
        [], "PATH", "Also write .json, .md, .html, .xml (JUnit), .csv, .png or .svg. Repeats."
    )
    quiet: bool = option(False, "", "Show no progress or messages.")
