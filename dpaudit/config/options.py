"""Every option. One declaration gives the flag, its help, the config key and the Python keyword."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dpaudit.config.values import (
    CommaListed,
    Count,
    Decay,
    Distinct,
    Listed,
    Mapped,
    Names,
    NonNegative,
    Number,
    Numbers,
    OpenShare,
    PathText,
    Positive,
    Range,
    Seed,
    Share,
    Text,
)

# Options that exclude each other. One given as a flag replaces any of its rivals in the config.
RIVALS = (("sigma", "epsilon", "no_privacy"), ("epochs", "steps"), ("twin", "baseline"), ("user", "simulate_users"))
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


def option(default: Any, metavar: str | None, help: str) -> Any:
    """Declare an option. Switches have an empty `metavar`; with None it is a config key and no flag."""
    return Field(default, description=help, json_schema_extra={"metavar": metavar})


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class SyntheticOptions(Options):
    """The patch data. Cells are ordered class 0 majority, class 0 minority, class 1 majority, class 1 minority."""

    records: Annotated[Count, Field(le=10**6)] = 900
    test_records: Annotated[Count, Field(le=10**6)] = 3600
    dimension: Annotated[Count, Field(ge=5, le=10**4)] = 100
    patch_noise: NonNegative = 0.2
    norms: tuple[Positive, Positive, Positive, Positive] = (4, 2, 1.5, 0.5)
    shares: tuple[Positive, Positive, Positive, Positive] = (4 / 9, 2 / 9, 2 / 9, 1 / 9)


class ColumnOptions(Options):
    """Tables"""

    label: Text | None = option(None, "COL", "The column to predict.")
    group: Names = option([], "COL", "A column that defines groups. Repeats.")
    bin: Annotated[dict[Text, Numbers], Mapped] = option(
        {}, "COL=EDGES", "Bin a numeric group column at edges (age=25,45,65) or into quantiles (age=4)."
    )
    separator: Text | None = option(None, "CHAR", "The field separator, if detection fails.")
    decimal: Literal[".", ","] | None = option(None, ".|,", "The decimal mark, if numbers are ambiguous.")
    encoding: Text | None = option(None, "NAME", "The text encoding, if detection fails.")
    sheet: Text | None = option(None, "NAME", "The sheet of an .xlsx file.")
    keep_case: bool = option(False, "", "Treat names that differ only in letter case as different.")


class SourceOptions(Options):
    """Data"""

    data: PathText = option("synthetic", "SOURCE", "synthetic, digits, mnist, fashion-mnist, cifar10, or a path.")
    test_data: PathText | None = option(None, "SOURCE", "Test rows, in place of a held-out split.")
    drop: Names = option([], "COL", "A column that the model must not see. Repeats.")
    categorical: Names = option([], "COL", "A column to read as categories, whatever it holds. Repeats.")
    test_fraction: OpenShare = option(0.2, "SHARE", "The share held out when the data has no test split.")
    split_seed: Seed = option(0, "N", "Seeds the split, thinning and synthetic data; never the noise.")
    thin: Annotated[dict[Text, Share], Mapped] = option(
        {}, "CLASS=SHARE", "Keep only this share of a class's training rows (8=0.09). Repeats."
    )
    classes: Annotated[Names, CommaListed] = option([], "A,B,...", "The class names, in the model's order.")
    bounds: Range | None = option(None, "LOW,HIGH", "The range of valid inputs, for arrays.")
    channels: Literal["first", "last"] | None = option(
        None, "first|last", "Where image arrays keep their channels, if ambiguous."
    )
    image_size: Annotated[Count, Field(le=1024)] | None = option(
        None, "PIXELS", "Resize a folder's images to this square."
    )
    metadata: PathText | None = option(None, "TABLE", "A table of image file names and --group columns.")
    pad: Annotated[int, Field(ge=0, le=256)] = option(0, "PIXELS", "Add a border to images, to study weak features.")
    pad_with: Literal["zeros", "noise"] = option("zeros", "zeros|noise", "What the border holds.")
    ranges: dict[Text, Range] = option({}, None, "The public [low, high] of each numeric column.")
    categories: dict[Text, Names] = option({}, None, "The public values of each categorical column.")
    synthetic: SyntheticOptions = option(
        SyntheticOptions(),
        None,
        "The synthetic data's records, test_records, dimension, patch_noise, norms and shares.",
    )


class UserOptions(Options):
    """Privacy for each user"""

    user: Text | None = option(None, "COL", "The column that says whose row it is. ε then protects whole users.")
    simulate_users: Annotated[Count, Field(ge=2, le=10**5)] | None = option(
        None, "N", "Deal the rows to this many simulated users."
    )
    classes_per_user: Count = option(2, "N", "The classes that each simulated user holds.")
    personal_heads: bool = option(False, "", "CENTAUR: share a private body, and give each user their own head.")

    @property
    def has_users(self) -> bool:
        return bool(self.user or self.simulate_users)


class DataOptions(SourceOptions, ColumnOptions, UserOptions):
    """Everything that decides which rows a model is trained and tested on."""


class ModelOptions(Options):
    """Model"""

    arch: Text | None = option(
        None,
        "NAME",
        "two-layer-cnn, linear, mlp, cnn, deep-cnn, scatter-linear, or your file.py:factory or "
        "module:factory. The default suits the data.",
    )
    width: Annotated[Count, Field(le=8192)] | None = option(
        None, "N", "Hidden units of mlp, or filters a class of two-layer-cnn."
    )
    mean: Numbers = option([], "M[,M,M]", "Subtracted from each channel or feature before the model.")
    std: Annotated[list[Positive], CommaListed] = option([], "S[,S,S]", "Divides it after that.")
    outputs: Literal["logits", "probabilities"] | None = option(
        None, "logits|probabilities", "What your own model returns. Detected by default."
    )
    initialisation: Literal["lecun", "he", "ntk", "xavier"] | None = option(
        None, "lecun|he|ntk|xavier", "How to draw the first weights. By default, as the architecture does."
    )
    heads: PathText | None = option(None, "FILE", "The file of personal heads. By default, beside the checkpoint.")
    trust: bool = option(False, "", "Allow model files and configs that can run code.")


class PrivacyOptions(Options):
    """Privacy"""

    sigma: Positive | None = option(None, "Z", "The noise multiplier.")
    epsilon: Positive | None = option(None, "E", "The target ε. With no privacy option it is 3.")
    no_privacy: bool = option(False, "", "Train without clipping or noise.")
    delta: OpenShare | None = option(None, "D", "δ. By default 1e-5, or less from 100,000 records on.")
    clip: Positive | None = option(None, "C", "The bound on each record's gradient norm. By default 1.")


class RecipeOptions(Options):
    """Training"""

    epochs: Positive | None = option(None, "N", "Expected passes over the data.")
    steps: Count | None = option(None, "N", "The number of steps, in place of --epochs.")
    batch_size: Count | None = option(None, "N", "The expected size of a Poisson batch.")
    lr: Positive | None = option(None, "RATE", "The learning rate. The default follows the noise.")
    momentum: Decay | None = option(None, "M", "SGD's momentum, or Adam's first decay rate.")
    optimizer: Literal["sgd", "adam"] = option("sgd", "sgd|adam", "The optimizer.")
    weight_decay: NonNegative = option(0.0, "W", "The L2 penalty.")
    average: Decay | None = option(
        None, "DECAY", "Keep a moving average of the weights, such as 0.99; 0 keeps the last. Costs no ε."
    )
    engine: Literal["auto", "fast", "opacus"] = option(
        "auto", "auto|fast|opacus", "What clips the gradients. auto takes fast wherever it applies."
    )
    chunk_size: Count | None = option(None, "N", "Records computed at once. Changes memory and speed only.")


class RemedyOptions(Options):
    """Remedies"""

    clipping: Literal["flat", "automatic", "global-adapt"] = option("flat", "RULE", "flat, automatic or global-adapt.")
    adapt_rate: OpenShare = option(0.1, "SHARE", "For global-adapt: the share of gradients meant to be near its bound.")
    freeze: Decay = option(0.0, "SHARE", "Freeze this share of hidden units, those that contribute least.")
    freeze_at: Annotated[list[OpenShare], CommaListed, Distinct] = option(
        [], "WHEN", "The points of the run at which to freeze an equal part. By default 0.25,0.5."
    )
    augment: Annotated[int, Field(ge=0, le=1024)] = option(
        0, "K", "Average K random views of each image, then clip once."
    )
    augment_with: Annotated[list[Literal["shift", "flip"]], CommaListed] = option(
        [], "shift,flip", "The kinds of view. By default shift, and flip for colour images."
    )
    init: PathText | None = option(None, "MODEL", "Start from this model. On the same rows, its ε is added.")
    backbone: PathText | None = option(None, "NAME", "Start from a timm model: its name on the hub, or a folder.")
    backbone_size: Annotated[int, Field(ge=32, le=1024)] | None = option(
        None, "PIXELS", "The size at which the backbone sees images. By default at most 160."
    )
    tune: Literal["head", "all"] | None = option(
        None, "head|all", "The layers to fine-tune. By default all for --init, and the head for --backbone."
    )
    hidden_state: bool = option(False, "", "Train a regularised logistic model under the hidden-state bounds.")
    feature_norm: Annotated[Positive, Field(le=1e6)] = option(
        1.0, "R", "For --hidden-state: the length that features are scaled to."
    )


class SaveOptions(Options):
    """Saving"""

    out: PathText | None = option(None, "PATH", "Where to write the checkpoint. For train, model.pt.")
    release: PathText | None = option(None, "PATH", "Also write a safetensors file that is fit to share.")
    resume: bool = option(False, "", "Finish the interrupted run that was writing to --out.")
    save_every: NonNegative = option(60.0, "SECONDS", "How often a private run saves itself for --resume.")


class BaselineOptions(Options):
    """Cost of privacy"""

    twin: bool = option(False, "", "Train a matched non-private twin as the baseline.")
    twin_lr: Positive | None = option(None, "RATE", "The twin's learning rate. By default it is searched for.")
    baseline: PathText | None = option(None, "MODEL", "A non-private model to compare with.")


class DisparityOptions(Options):
    """Disparity"""

    positive: Text | None = option(None, "CLASS", "The positive one of two classes. By default the last.")
    show_images: Annotated[int, Field(ge=0, le=60)] = option(
        0, "N", "Put up to N images that privacy broke in HTML and picture reports. They are private data."
    )


class PredictionOptions(Options):
    """Predictions in place of a model"""

    predictions: PathText | None = option(None, "FILE", "A table of labels and predictions; - reads stdin.")
    prediction: Text | None = option(None, "COL", "Its column of predicted classes.")
    baseline_prediction: Text | None = option(None, "COL", "Its column of a non-private model's predictions.")
    threshold: Number | None = option(None, "T", "Read predictions as scores, positive from T upward.")


class AttackOptions(Options):
    """Attack"""

    radius: Annotated[list[NonNegative], CommaListed, Distinct] = option(
        [],
        "R",
        "How far an input may move; on tables, a share of each column's range. Repeats; 8/255 is valid.",
    )
    norm: Literal["linf", "l2"] = option("linf", "linf|l2", "The norm that the radius is measured in.")
    strength: Literal["pgd", "strong"] = option("pgd", "pgd|strong", "strong adds APGD, FAB and Square after PGD.")
    attack_steps: Count = option(20, "N", "PGD steps.")
    attack_rows: Count | None = option(None, "N", "Attack a random sample of this many test rows.")
    accuracy_only: bool = option(False, "", "Stop at each record's first failure: faster, but gives no loss.")


class PretrainOptions(Options):
    """Pre-training"""

    public_data: PathText | None = option(None, "SOURCE", "Public data with the same inputs.")
    public_fraction: OpenShare = option(0.2, "SHARE", "Otherwise, the share of training rows taken as public.")
    shift: Annotated[list[Number], CommaListed, Distinct] = option(
        [], "AMOUNT", "How far the public and the private data are apart. Repeats."
    )
    shift_kind: Literal["rotation", "padding", "noise"] = option(
        "rotation", "KIND", "rotation (in degrees), padding (in pixels) or noise (its standard deviation)."
    )
    scratch_lr: Positive | None = option(None, "RATE", "The scratch arm's learning rate. By default it is tuned.")
    seeds: Annotated[Count, Field(le=1000)] | None = option(
        None, "N", "Runs of each arm or setting. By default 3, or 5 for compare-pretrain on synthetic data."
    )


class SweepOptions(Options):
    """Sweep"""

    grid: dict[Text, Annotated[list[Any], Listed]] = option(
        {},
        None,
        "For each option to vary, its values. `epsilon: none` is no privacy, and `shift: scratch` no pre-training.",
    )
    methods: dict[Text, dict[Text, Any] | None] = option({}, None, "Named sets of options, each run over the grid.")
    audits: Annotated[list[Literal["disparity", "twin", "fnr", "attack"]], CommaListed] = option(
        ["disparity"], "NAME", "What to measure on each model: disparity (always), twin, fnr, attack. Repeats."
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
    against: PathText | None = option(None, "REPORT", "An earlier JSON report; a regression from it fails.")


class GateOptions(Options):
    """Gate"""

    policy: PathText | None = option(None, "FILE", "A YAML file of rules that set the exit code.")
    point_estimates: bool = option(False, "", "Judge rules by estimates instead of whole intervals.")
    max_epsilon: NonNegative | None = option(None, "E", "Short for the policy rule max_epsilon.")
    min_accuracy: Share | None = option(None, "SHARE", "Short for the policy rule min_accuracy.")
    max_gap: Share | None = option(None, "SHARE", "Short for max_class_gap and, with groups, max_group_gap.")
    min_robust_accuracy: Share | None = option(None, "SHARE", "Short for the policy rule min_robust_accuracy.")


class RunOptions(Options):
    """Run and output"""

    seed: Seed | None = option(None, "N", "Makes a run repeatable. Whoever knows it can regenerate the noise.")
    device: Text = option("cpu", "NAME", "cpu, cuda or cuda:N.")
    as_json: bool = Field(
        False, alias="json", description="Print one JSON document.", json_schema_extra={"metavar": ""}
    )
    report: Annotated[list[PathText], Listed, Distinct] = option(
        [], "PATH", "Also write .json, .md, .html, .xml (JUnit), .csv, .png or .svg. Repeats."
    )
    quiet: bool = option(False, "", "Show no progress or messages.")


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
    AttackOptions,
    PretrainOptions,
    SweepOptions,
    ExecutorOptions,
    AuditOptions,
    GateOptions,
    RunOptions,
):
    """All options of all commands, so that one config file can serve a whole pipeline."""

    _flags: frozenset[str] = frozenset()

    @model_validator(mode="after")
    def _refuse_rivals(self) -> Self:
        for rivals in RIVALS:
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

    def inputs_read(self) -> list[str]:
        paths = [getattr(self, name) for name in INPUT_PATHS] + [(self.arch or "").rpartition(":")[0]]
        return [path for path in paths if path]

    def outputs_written(self, saves: bool) -> list[str]:
        return [*self.report, *(path for path in (self.out, self.release) if path and saves)]

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def for_repeat(self, repeat: int) -> Self:
        """The settings of one of several independent runs."""
        return self if self.seed is None else self.replace(seed=self.seed * 1000 + repeat)

    @property
    def audit_seed(self) -> int:
        """Randomness that protects nobody (twins, attacks) is fixed, so that audits repeat."""
        return self.seed or 0


# The groups that help and the reference page show, titled by their docstrings.
PANELS: tuple[type[Options], ...] = (
    SourceOptions,
    ColumnOptions,
    UserOptions,
    *Settings.__bases__[1:],
)
