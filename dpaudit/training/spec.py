"""What training is asked for. None leaves a choice to the defaults, which `plan_fit` fills in."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from dpaudit.privacy.randomness import keyed


@dataclass(frozen=True)
class ModelChoice:
    """Which network to start from."""

    arch: str | None = None
    width: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    outputs: str | None = None
    logits: str | None = None
    initialisation: str | None = None
    init: str | None = None
    backbone: str | None = None
    backbone_size: int | None = None
    tune: str | None = None
    feature_norm: float = 1.0
    trust: bool = False

    @property
    def is_normalised(self) -> bool:
        """Whether the user declared a mean or a standard deviation."""
        return self.mean is not None or self.std is not None


@dataclass(frozen=True)
class PrivacyTarget:
    """A noise multiplier, or the ε to find one for."""

    sigma: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    clip: float | None = None


@dataclass(frozen=True)
class RecipeChoice:
    """How to optimise."""

    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    momentum: float | None = None
    optimizer: Literal["sgd", "adam", "adamw", "own"] | None = None
    weight_decay: float | None = None
    average: float | None = None
    clipping: str = "flat"
    adapt_rate: float = 0.1
    freeze: float = 0.0
    freeze_at: list[float] | None = None
    augment: int = 0
    augment_with: list[str] | None = None
    balance: bool = False
    class_weight: dict[str, float] = field(default_factory=dict)
    adversarial: float = 0.0
    local_steps: int | None = None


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


@dataclass(frozen=True)
class Compute:
    """Choices that change speed and memory, and nothing else."""

    device: str = "cpu"
    engine: str = "auto"
    chunk_size: int | None = None


@dataclass(frozen=True)
class TrainingSpec:
    """Everything that the user may say about a training run."""

    model: ModelChoice = field(default_factory=ModelChoice)
    recipe: RecipeChoice = field(default_factory=RecipeChoice)
    target: PrivacyTarget = field(default_factory=PrivacyTarget)
    is_private: bool = True
    mechanism: str = "records"  # A key of `MECHANISMS`.
    preprocessing: Literal["private", "data"] | None = None
    centring: Literal["auto", "always", "never"] = "auto"
    compute: Compute = field(default_factory=Compute)
    seed: int | None = None
    code: OwnCode = field(default_factory=OwnCode)
    records: int | None = None  # The declared number of training rows or users.
    other_people: bool = False  # The earlier stages are declared to have seen none of these people.
    encodes_as_if_private: bool = False  # Without privacy, it still takes a private run's encoding and architecture.
    look_key: int | None = field(default=None, repr=False)  # Lets a resumed run get the same noisy answers again.

    @property
    def seed_for_looks(self) -> int | None:
        """What keys the noise of the looks before training."""
        return keyed(self.seed, "looks") if self.look_key is None else self.look_key

    @property
    def audit_seed(self) -> int:
        """Randomness that protects nobody (twins, pilots, attacks) is fixed, so that audits repeat."""
        return self.seed or 0

    @property
    def learns_preprocessing(self) -> bool:
        """Whether all that the model takes from the rows is learnt with noise."""
        return self.is_private and self.preprocessing != "data"

    def with_model(self, **changes: Any) -> "TrainingSpec":
        """A copy with these fields of the model choice changed."""
        return replace(self, model=replace(self.model, **changes))

    def with_recipe(self, **changes: Any) -> "TrainingSpec":
        """A copy with these fields of the recipe choice changed."""
        return replace(self, recipe=replace(self.recipe, **changes))

    def for_repeat(self, repeat: int) -> "TrainingSpec":
        """The spec of one of several independent runs."""
        return replace(self, seed=None if self.seed is None else self.seed * 1000 + repeat, look_key=None)


@dataclass(frozen=True)
class SavingSpec:
    """Where a run's files go. Without `out`, it cannot be resumed."""

    out: str | None = None
    release: str | None = None
    heads: str | None = None
    resume: bool = False
    save_every: float = 60.0
    keeps_previous: bool = False  # Nobody named `out`, so a model that is there is kept under another name.

    @staticmethod
    def private_beside(checkpoint: str | Path) -> str:
        """Where a checkpoint's private file is."""
        return f"{checkpoint}.private"

    @staticmethod
    def previous_of(checkpoint: str | Path) -> str:
        """What a checkpoint is called once a newer model has taken its name."""
        return str(Path(checkpoint).with_stem(f"{Path(checkpoint).stem}.previous"))

    @staticmethod
    def heads_beside(checkpoint: str | Path) -> str:
        """Where a checkpoint's personal heads are by default."""
        return str(Path(checkpoint).with_suffix(".heads.safetensors"))
