"""The options that belong to single commands, to the gate and to the output."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from dpaudit.config.options import (
    CommaListed,
    Count,
    Distinct,
    Listed,
    Names,
    NonNegative,
    Number,
    OpenShare,
    Options,
    PathText,
    Positive,
    Seed,
    Share,
    Text,
    option,
)
from dpaudit.config.run import DecisionOptions, RunConfig
from dpaudit.files import heads_beside


class SaveOptions(Options):
    """Saving"""

    out: PathText | None = option(
        None, "PATH", "The file to write: for train, by default model.pt. For scaffold, a folder. For export, either."
    )
    release: PathText | None = option(None, "PATH", "Also write a safetensors file to share, if no gate stops it.")
    resume: bool = option(False, "", "Finish the interrupted run that was writing to --out.")
    save_every: NonNegative = option(60.0, "SECONDS", "How often a private run saves itself for --resume.")

    @property
    def keeps_previous(self) -> bool:
        """Whether `out` is only the command line's default, so that a model that is there must not be lost."""
        return self.out is not None and "out" not in self.model_fields_set

    def heads_file(self, config: RunConfig) -> str | None:
        """Where that run's personal heads go, if it has any to save."""
        if not (config.data.personal_heads and self.out):
            return None
        return config.model.heads or heads_beside(self.out)


class BaselineOptions(Options):
    """Cost of privacy"""

    twin: bool = option(False, "", "Train a matched non-private twin as the baseline.")
    twin_lr: Positive | None = option(None, "RATE", "The twin's learning rate. By default it is searched for.")
    accept_guess: bool = option(False, "", "Let cost rules pass although the twin's recipe was guessed.")
    baseline: PathText | None = option(None, "MODEL", "A non-private model to compare with, such as an ONNX file.")
    _estimator: Any = None

    @property
    def baseline_model(self) -> Any:
        """The baseline's path, or the estimator that a Python caller gave, which `baseline` then only names."""
        return self.baseline if self._estimator is None else self._estimator

    def with_estimator(self, estimator: Any) -> Self:
        """A copy with this `baseline_model`."""
        copy = self.model_copy()
        copy._estimator = estimator
        return copy


class DisparityOptions(DecisionOptions):
    """Decisions and images"""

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


class PublicOptions(Options):
    """Where public data comes from, and how it is shifted."""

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


class PretrainOptions(PublicOptions):
    """Pre-training"""

    scratch_lr: Positive | None = option(None, "RATE", "The scratch arm's learning rate. By default it is tuned.")
    seeds: Annotated[Count, Field(le=1000)] | None = option(
        None,
        "N",
        "Runs of each arm or setting. By default 3; for audit 1, and for compare-pretrain on synthetic data 5.",
    )


class SearchOptions(Options):
    """Searching for a remedy"""

    goal: Literal["worst-slice", "auc", "cost-gap", "robustness"] = option(
        "worst-slice", "GOAL", "What to improve: worst-slice, auc, cost-gap or robustness. A rare outcome gets auc."
    )
    max_accuracy_loss: Share = option(
        0.05, "SHARE", "The overall accuracy that a remedy may give up; of amounts, as a share of their spread."
    )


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
    max_epsilon: NonNegative | None = option(None, "E", "The policy rule of this name; or a new account's cap.")
    min_accuracy: Share | None = option(None, "SHARE", "Short for the policy rule min_accuracy.")
    max_gap: NonNegative | None = option(None, "GAP", "Short for max_class_gap and, with groups, max_group_gap.")
    min_robust_accuracy: Share | None = option(None, "SHARE", "Short for the policy rule min_robust_accuracy.")


def _not_blank(path: str) -> str:
    """A shell variable that is not set must not turn an account off."""
    if not path.strip():
        raise ValueError("it should name a file")
    return path


class AccountOptions(Options):
    """One budget across runs"""

    account: Annotated[PathText, AfterValidator(_not_blank)] | None = option(
        None, "FILE", "The running total of all runs on these people. A run that would pass its cap is refused."
    )


class HidingOptions(Options):
    """Sharing a report"""

    report_epsilon: Annotated[Positive, Field(ge=0.001, le=1000)] | None = option(
        None, "E", "Add noise at this ε, so that the report can be published."
    )
    min_cell: Count | None = option(None, "N", "Hide slices of fewer rows, and others that would give them away.")


class RunOptions(Options):
    """Run and output"""

    seed: Seed | None = option(None, "N", "Repeats a run on one machine. Whoever knows it can regenerate the noise.")
    as_json: bool = Field(
        False, alias="json", description="Print one JSON document.", json_schema_extra={"metavar": ""}
    )
    report: Annotated[list[PathText], Listed, Distinct] = option(
        [], "PATH", "Also write .json, .md, .html, .xml (JUnit), .csv, .png or .svg. Repeats."
    )
    quiet: bool = option(False, "", "Show no progress or messages.")


_LONG_NAMES = {"population": "p", "shadow": "s", "reference": "r", "distillation": "d"}


def _attack_name(value: Any) -> Any:
    name = str(value).strip().lower()
    return _LONG_NAMES.get(name, name)


AttackName = Annotated[Literal["rmia", "lira", "p", "s", "r", "d", "base", "all"], BeforeValidator(_attack_name)]


class MembershipOptions(Options):
    """Membership inference"""

    attack: Annotated[list[AttackName], CommaListed] = option(
        [], "NAME", "RMIA (the default), LiRA, P, S, R, D, Base (for language models) or all. Repeats."
    )
    references: Annotated[int, Field(ge=0, le=256)] = option(4, "N", "Reference models to train. They are cached.")

    @property
    def references_trained(self) -> int:
        """The models that these attacks train as the target was trained."""
        return 0 if self.attack and set(self.attack) <= {"p", "base", "d"} else self.references


class CanaryOptions(Options):
    """Canaries"""

    canary_kind: Literal["gradient", "input"] | None = option(
        None,
        "gradient|input",
        "input sees only the final model, and is far weaker. It plants mislabelled test rows, or made-up secrets in "
        "a language model. By default gradient, or input with --task next-token.",
    )
    canaries: Annotated[int, Field(ge=50, le=100_000)] | None = option(
        None, "N", "By default 40,000 gradient canaries, 1,000 mislabelled rows or 500 secrets."
    )


class ScriptOptions(Options):
    """Verifying a script"""

    args: Annotated[list[Text], Listed] = option(
        [], None, "The script's own arguments. On the command line they follow `--`."
    )
    module: Text | None = option(None, "NAME", "Run this module in place of a script, as `python -m` does.")
    python: PathText | None = option(
        None, "PATH", "The Python that runs the script, such as .venv/bin/python. By default dpaudit's own."
    )
    time_limit: Annotated[Positive, Field(le=10**6)] = option(300.0, "SECONDS", "How long the script may take in all.")


class ExposureOptions(Options):
    """Exposure"""

    kernel: Literal["nngp", "rbf", "linear"] = option("nngp", "nngp|rbf|linear", "nngp is an infinitely wide network.")
    activation: Literal["relu", "erf"] = option("relu", "relu|erf", "That network's activation.")
    kernel_depth: Annotated[Count, Field(le=50)] = option(2, "N", "That network's hidden layers.")
    ridge: Annotated[Number, Field(ge=1e-6, le=1e6)] = option(0.05, "S", "The variance of the noise on the labels.")
    max_records: Annotated[int, Field(ge=2, le=20_000)] = option(5000, "N", "Above this, a random sample is scored.")
    top: Count = option(10, "N", "How many of the most exposed records to list.")
    record: Annotated[int, Field(ge=0)] | None = option(
        None, "N", "Find the query that reveals most about this record, and show both."
    )


class BudgetOptions(Options):
    """Budget"""

    sample_rate: Annotated[Share, Field(gt=0)] | None = option(None, "Q", "Each record's chance of joining a batch.")
    sampling: Literal["poisson", "shuffle", "without-replacement"] | None = option(
        None, "HOW", "How batches are drawn. dpsgd: poisson or shuffle. hidden-state: shuffle or without-replacement."
    )
    fpr: Annotated[list[OpenShare], CommaListed, Distinct] = option(
        [], "RATE", "dpsgd, shuffle: a false-positive rate to tabulate. Repeats."
    )
    runs: Annotated[Number, Field(ge=1, le=10**6)] | None = option(None, "N", "tuning: the mean number of runs.")
    run_distribution: Literal["logarithmic", "geometric", "poisson"] = option(
        "logarithmic", "NAME", "tuning: what their number is drawn from: logarithmic, geometric or poisson."
    )
    convexity: Positive | None = option(None, "LAMBDA", "hidden-state: the loss's strong convexity.")
    smoothness: Positive | None = option(None, "BETA", "hidden-state: the loss's smoothness.")
    gaussian_start: bool = option(False, "", "hidden-state: the start is N(0, 2σ²/λ), as Chourasia et al. require.")
    users: Count | None = option(None, "N", "shuffle: the number of users.")
    local_epsilon: Annotated[Positive, Field(le=100)] | None = option(None, "E", "shuffle: each report's own ε.")
    restricted_randomiser: bool = option(
        False, "", "shuffle: take the tighter bound that holds for some randomisers only."
    )
    record_value: Number = option(1.0, "A", "random-init: the differing record's loss is ½(θ - A)².")
    start_std: Positive = option(1.0, "S", "random-init: the standard deviation of the start.")
    depth: Annotated[int, Field(ge=2, le=64)] = option(3, "N", "init: the network's layers.")
    inputs: Count = option(784, "N", "init: its inputs, if there is no --data.")
    output_count: Count = option(10, "N", "init: its outputs, if there is no --data.")
    langevin_noise: Annotated[Number, Field(ge=1e-9, le=1e9)] = option(
        0.01, "S", "init: σ, where each step adds N(0, 2 × lr × σ²)."
    )


class ScoringOptions(Options):
    """Scoring new rows"""

    allow_unusual: Names = option(
        [], "COL", "Score although this column is mostly blank, unseen or far out of range. Repeats."
    )
    reasons: Count | None = option(None, "N", "Add the N columns that move each row's score most, and by how much.")
