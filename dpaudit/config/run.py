"""`RunConfig`: all that decides what a training run computes. Each option is declared once, as a field.

    config = RunConfig().with_options(data="adult.csv", label=["Salary"], epsilon=1.0)
    config.privacy.epsilon  # 1.0

A sweep, a search or an ablation is a list of these. None leaves a choice to the defaults, which `plan_fit` fills in.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator

from dpaudit.config.options import (
    CommaListed,
    Count,
    Decay,
    Distinct,
    Mapped,
    Names,
    NonNegative,
    Number,
    Numbers,
    OpenShare,
    Options,
    PathText,
    Positive,
    Range,
    Seed,
    Share,
    Text,
    option,
    option_names,
)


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

    task: Literal["classification", "regression", "multi-label", "next-token"] = option(
        "classification",
        "NAME",
        "classification; regression, for an amount; multi-label, with --label repeated; or next-token, with --text.",
    )
    label: Names = option([], "COL", "The column to predict. For multi-label, it repeats.")
    group: Names = option([], "COL", "A column that defines groups. Repeats.")
    bin: Annotated[dict[Text, Numbers], Mapped] = option(
        {}, "COL=EDGES", "Bin a numeric group column at edges (age=25,45,65) or into quantiles (age=4)."
    )
    columns: Annotated[list[Annotated[Text, AfterValidator(str.strip)]], CommaListed] = option(
        [], "A,B,...", "The column names, in order, for a file with no header."
    )
    separator: Text | None = option(None, "CHAR", "The field separator, if detection fails.")
    decimal: Literal[".", ","] | None = option(None, ".|,", "The decimal mark, if numbers are ambiguous.")
    encoding: Text | None = option(None, "NAME", "The encoding of text that is not Unicode, such as shift_jis.")
    sheet: Text | None = option(None, "NAME", "The sheet of an .xlsx file.")
    keep_case: bool = option(False, "", "Treat names that differ only in letter case as different.")

    @field_validator("label", mode="before")
    @classmethod
    def _listed(cls, label: Any) -> Any:
        """A checkpoint up to format 4 stores null where there is no label."""
        return [] if label is None else label

    @property
    def first_label(self) -> str | None:
        """The column to predict, of a task that has one."""
        return self.label[0] if self.label else None


class SourceOptions(Options):
    """Data"""

    data: PathText = option("synthetic", "SOURCE", "synthetic, digits, mnist, fashion-mnist, cifar10, or a path.")
    test_data: PathText | None = option(None, "SOURCE", "Test rows, in place of a held-out split.")
    drop: Names = option([], "COL", "A column that the model must not see. Repeats.")
    categorical: Names = option([], "COL", "A column to read as categories, whatever it holds. Repeats.")
    text: Text | None = option(None, "COL", "A column of free text, which a transformer reads.")
    image: Text | None = option(None, "COL", "A column of image files, by their paths from the table's folder.")
    input: Annotated[Names, CommaListed] = option([], "NAME", "An array of an .npz file that the model takes. Repeats.")
    test_fraction: OpenShare = option(0.2, "SHARE", "The share held out when the data has no test split.")
    split_seed: Seed = option(0, "N", "Seeds the split, thinning and synthetic data; never the noise.")
    thin: Annotated[dict[Text, Share], Mapped] = option(
        {}, "CLASS=SHARE", "Keep only this share of a class's training rows (8=0.09). Repeats."
    )
    classes: Annotated[Names, CommaListed] = option([], "A,B,...", "The class names, in the model's order.")
    bounds: Range | None = option(None, "LOW,HIGH", "The range of valid inputs, for arrays and deep images.")
    channels: Literal["first", "last"] | None = option(
        None, "first|last", "Where image arrays keep their channels, if ambiguous."
    )
    image_size: Annotated[Count, Field(le=1024)] | None = option(None, "PIXELS", "Resize image files to this square.")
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
        """Whether each row belongs to a user."""
        return bool(self.user or self.simulate_users)


class DataOptions(SourceOptions, ColumnOptions, UserOptions):
    """Everything that decides which rows a model is trained and tested on."""


class DataConfig(DataOptions):
    """A run's data. A checkpoint's private file stores this, so its field names are part of that format."""

    by_position: bool = False  # Files up to format 3 were split by class and position, and find their rows that way.

    @property
    def user_column(self) -> str | None:
        """What says who a user is, in one spelling."""
        if self.simulate_users:
            return f"{self.simulate_users} simulated, {self.classes_per_user} classes each, seed {self.split_seed}"
        return self.user and "_".join(self.user.casefold().replace("-", " ").split())

    @property
    def names_data(self) -> bool:
        """Whether the user named the data."""
        return "data" in self.model_fields_set


def _known_or_own(*names: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if ":" in value:
            return value
        if (name := value.strip().lower().replace("_", "-")) not in names:
            raise ValueError(f"it should be {', '.join(map(repr, names))} or file.py:name")
        return name

    return check


class ModelConfig(Options):
    """Model"""

    arch: Text | None = option(
        None,
        "NAME",
        "two-layer-cnn, linear, interactions, mlp, cnn, deep-cnn, scatter-linear, or your file.py:factory or "
        "module:factory. The default suits the data.",
    )
    width: Annotated[Count, Field(le=8192)] | None = option(
        None, "N", "Hidden units of mlp or interactions, or filters a class of two-layer-cnn."
    )
    mean: Numbers | None = option(None, "M[,M,M]", "Subtracted from each channel or feature before the model.")
    std: Annotated[list[Positive], CommaListed] | None = option(None, "S[,S,S]", "Divides it after that.")
    outputs: Literal["logits", "probabilities"] | None = option(
        None, "logits|probabilities", "What your own model returns. Detected by default."
    )
    logits: Text | None = option(
        None, "KEY", "Where its scores are, if it returns several: a position, key or attribute."
    )
    initialisation: Literal["lecun", "he", "ntk", "xavier"] | None = option(
        None, "lecun|he|ntk|xavier", "How to draw the first weights. By default, as the architecture does."
    )
    init: PathText | None = option(None, "MODEL", "Start from this model. Its ε is added to this run's.")
    backbone: PathText | None = option(
        None, "NAME", "A timm or transformers model, for images or --text: its name on the hub, or a folder."
    )
    backbone_size: Annotated[int, Field(ge=32, le=1024)] | None = option(
        None, "PIXELS", "The size at which the backbone sees images. By default at most 160."
    )
    tune: Literal["head", "lora", "all"] | None = option(
        None,
        "head|lora|all",
        "What to fine-tune. By default all for --init, and the head for --backbone, but lora for a language model or "
        "one of transformers' vision models.",
    )
    rank: Annotated[Count, Field(le=1024)] | None = option(None, "R", "The rank of --tune lora. By default 8.")
    feature_norm: Annotated[Positive, Field(le=1e6)] = option(
        1.0, "R", "For --hidden-state: the length that features are scaled to."
    )
    heads: PathText | None = option(None, "FILE", "The file of personal heads. By default, beside the checkpoint.")
    trust: bool = option(False, "", "Allow model files and configs that can run code.")

    @property
    def is_normalised(self) -> bool:
        """Whether the user declared a mean or a standard deviation."""
        return self.mean is not None or self.std is not None


class PrivacyConfig(Options):
    """Privacy"""

    sigma: Positive | None = option(None, "Z", "The noise multiplier.")
    epsilon: Positive | None = option(None, "E", "The target ε. With no privacy option it is 3.")
    no_privacy: bool = option(False, "", "Train without clipping or noise.")
    delta: OpenShare | None = option(None, "D", "δ. By default 1e-5, or less from 100,000 records on.")
    clip: Positive | None = option(None, "C", "The bound on each record's gradient norm. Usually 1 by default.")
    preprocessing: Literal["private", "data"] | None = option(
        None,
        "private|data",
        "private, the default, learns the data's size, classes and encoding with noise, within ε. "
        "data reads them exactly, outside it.",
    )
    records: Count | None = option(
        None, "N", "The number of training rows or users, if it is public. Otherwise training counts them with noise."
    )
    other_people: bool = option(False, "", "The --init model saw none of these people, so its ε is not added.")
    hidden_state: bool = option(False, "", "Train a regularised logistic model under the hidden-state bounds.")


class RecipeOptions(Options):
    """Training"""

    epochs: Positive | None = option(None, "N", "Expected passes over the data.")
    steps: Count | None = option(None, "N", "The number of steps, in place of --epochs.")
    batch_size: Count | None = option(None, "N", "The expected size of a Poisson batch.")
    lr: Positive | None = option(None, "RATE", "The learning rate. The default follows the noise.")
    warmup: Decay = option(0.0, "SHARE", "Raise the learning rate from near 0 over this share of the steps.")
    decay: Literal["none", "linear", "cosine"] = option(
        "none", "NAME", "How the learning rate then falls toward 0: none, linear or cosine."
    )
    momentum: Decay | None = option(None, "M", "SGD's momentum, or Adam's first decay rate.")
    optimizer: Annotated[Text, AfterValidator(_known_or_own("sgd", "adam", "adamw"))] | None = option(
        None,
        "NAME",
        "sgd, adam, adamw, or file.py:name for a function from the parameters to your own. By default sgd, "
        "but adam for a transformer that is fine-tuned.",
    )
    loss: Annotated[Text, AfterValidator(_known_or_own("cross-entropy"))] | None = option(
        None,
        "NAME",
        "cross-entropy, the default for classes, or file.py:name for your own, which takes the output and the labels.",
    )
    weight_decay: NonNegative | None = option(None, "W", "The L2 penalty. By default there is none.")
    average: Decay | None = option(
        None, "DECAY", "Keep a moving average of the weights, such as 0.99; 0 keeps the last. Costs no ε."
    )


class RemedyOptions(Options):
    """Remedies"""

    balance: bool = option(False, "", "Aim at equal accuracy across classes, by centring and a shift of the logits.")
    centring: Literal["auto", "always", "never"] = option(
        "auto", "auto|always|never", "Centre the features with noise, within ε. auto does so where it is known to help."
    )
    class_weight: Annotated[dict[Text, Annotated[Positive, Field(le=1e6)]], Mapped] = option(
        {}, "CLASS=W", "Multiply this class's loss by W, before any clipping. Repeats."
    )
    adversarial: NonNegative = option(0.0, "R", "Train on adversarial examples of this L∞ radius, in attack's units.")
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
    local_steps: Annotated[Count, Field(le=100)] | None = option(
        None, "N", "For --personal-heads: each user's steps in a round. By default 3."
    )


class TrainingConfig(RecipeOptions, RemedyOptions):
    """How a run optimises."""


class DecisionOptions(Options):
    """Decisions"""

    positive: Text | None = option(
        None, "CLASS", "The positive class: by default the last of two. For the ratio rules, the favourable outcome."
    )
    threshold: Number | None = option(
        None, "T", "Predict the positive class from a probability or score of T upward. Training stores it."
    )
    top_share: OpenShare | None = option(
        None, "SHARE", "Predict it for this share of the rows. Training finds that threshold within ε."
    )

    @property
    def decides(self) -> bool:
        """Whether the user chose where the positive class begins."""
        return self.threshold is not None or self.top_share is not None


class SpeedOptions(Options):
    """Speed"""

    device: Text = option("auto", "NAME", "auto, cpu, cuda, cuda:N or mps. auto takes a CUDA GPU if there is one.")
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "NAME", "auto, float32 or bfloat16, for training. auto takes bfloat16 for a large model on a GPU."
    )
    engine: Literal["auto", "fast", "opacus", "single"] = option(
        "auto", "NAME", "What clips the gradients: fast, opacus or single. auto takes the first that applies."
    )
    chunk_size: Count | None = option(None, "N", "Records computed at once. Changes memory and speed only.")


class WorkerOptions(Options):
    """Parallel runs"""

    workers: Annotated[Count, Field(le=256)] = option(1, "N", "Local processes, which share the cores.")
    scheduler: Text | None = option(None, "ADDRESS", "A Dask scheduler whose workers do the runs.")


class Runtime(SpeedOptions, WorkerOptions):
    """Choices that change speed, memory and rounding. No file holds them, and a cache key only the precision."""


# The options that say which rows to read, and all those of a training run.
DATA = option_names(SourceOptions, ColumnOptions)
TRAINING = option_names(*DATA, ModelConfig, PrivacyConfig, RecipeOptions, RemedyOptions, SpeedOptions, UserOptions)


@dataclass(frozen=True)
class OwnCode:
    """The user's own. A loss or an optimizer is `file.py:name`, or from Python the thing itself."""

    loss: Any = None
    optimizer: Any = None
    trainer: Any = None  # A function that trains a twin or a reference model.
    token: str = ""  # Python objects cannot be told apart in a cache key, so each call has a new one of these.
    states_loss: bool = False  # The user has said what the loss was, if only that it was the usual one.

    @property
    def files(self) -> list[str]:
        """The `file.py:name` or `module:name` of each that has one."""
        return [each for each in (self.loss, self.optimizer) if isinstance(each, str)]


_SECTIONS = ("data", "model", "privacy", "training", "decision", "runtime")


@dataclass(frozen=True)
class RunConfig:
    """One training run; or for a model from elsewhere, what the user says of the run that made it."""

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    decision: DecisionOptions = field(default_factory=DecisionOptions)
    seed: int | None = None
    code: OwnCode = field(default_factory=OwnCode)
    runtime: Runtime = field(default_factory=Runtime, compare=False)
    encodes_as_if_private: bool = False  # Without privacy, it still takes a private run's encoding and architecture.
    is_charged: bool = False  # To an account.
    query_key: int | None = field(default=None, repr=False)  # Lets a resumed run get the same noisy answers again.

    def with_options(self, **options: Any) -> Self:
        """A copy with these options changed, each in its own section. The values are taken as valid."""
        sections: dict[str, Any] = {}
        for name in _SECTIONS:
            section: Options = getattr(self, name)
            own = {key: options.pop(key) for key in list(options) if key in type(section).model_fields}
            sections[name] = section.replace(**own)
        return replace(self, **sections, **options)

    def for_repeat(self, repeat: int) -> Self:
        """The config of one of several independent runs."""
        return replace(self, seed=None if self.seed is None else self.seed * 1000 + repeat, query_key=None)

    def key(self) -> str:
        """The config as a cache key holds it. Where the rows lie is left out, since their contents are what counts."""
        sections = [
            self.data.model_dump(exclude={"data", "test_data", "metadata"}),
            self.model.model_dump(exclude={"trust"}),
            self.privacy.model_dump(),
            self.training.model_dump(),
            self.decision.model_dump(),
        ]
        others = [self.seed, self.code.token, self.encodes_as_if_private, self.is_charged]
        return json.dumps([*sections, *others], sort_keys=True)

    @property
    def is_private(self) -> bool:
        """Whether the run clips and adds noise."""
        return not self.privacy.no_privacy

    @property
    def learns_preprocessing(self) -> bool:
        """Whether all that the model takes from the rows is learnt with noise."""
        return self.is_private and self.privacy.preprocessing != "data"

    @property
    def mechanism(self) -> str:
        """A key of `MECHANISMS`."""
        if self.privacy.hidden_state:
            return "hidden-state"
        if self.data.personal_heads:
            return "centaur"
        return "users" if self.data.has_users else "records"

    @property
    def audit_seed(self) -> int:
        """Randomness that protects nobody (twins, pilots, attacks) is fixed, so that audits repeat."""
        return self.seed or 0
