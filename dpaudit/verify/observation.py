"""What the script's process reports back. It holds measurements alone, which the checks set against the claim."""

from typing import Literal

from pydantic import Field

from dpaudit.record import Record

Steps = tuple[float, float, int]  # A noise multiplier, a sample rate, and how many steps had them.


class Properties(Record):
    """What a probe found beside its figures. None means that it was not tried, or could not be told."""

    is_editable: bool | None = None  # Real records could be added and removed.
    growth: float | None = None  # How much further a gradient a hundred times as long moves the update.
    clip_binds: bool | None = None  # On some record as it is. This is asked only where gradients cannot be scaled.
    interaction: float | None = None  # How much the other records change one record's effect, as a share of it.
    coupling: Literal["displacing", "inputs", "padding", "outputs", "loss", "microbatches", "sum"] | None = None
    is_steady: bool | None = None  # No random draw depends on the batch's size.
    is_linear: bool | None = None  # The update is, in the gradient and the noise.
    is_cut_off: bool | None = None  # Large draws of noise are.
    kurtosis: float | None = None  # In excess of a normal's, for noise that comes from no normal draw.
    is_noise_shared: bool | None = None  # Fewer numbers are drawn than get noise.
    has_hidden_noise: bool | None = None  # Something that looks like noise changes with no generator.
    has_same_noise: bool | None = None  # And it is the same at the next step.
    has_other_noise: bool | None = None  # A few normal draws go where they could not be followed.
    has_fixed_seed: bool | None = None
    noise_follows_data: bool | None = None
    is_noise_sparse: bool | None = None  # Which weights get noise depends on the batch.
    is_mean: bool | None = None  # The sum is divided by the batch's real size.
    size_in_noise: bool | None = None
    size_in_update: bool | None = None
    carried: Literal["nothing", "sum", "clip", "other"] | None = None  # To the next step, without noise.
    unnoised: list[str] = Field(default_factory=list)
    leaky_buffers: list[str] = Field(default_factory=list)
    has_other_path: bool | None = None  # Some weights learn from the batch, and may do so through noised ones.
    skips_empty: bool | None = None


class Probe(Record):
    """One step, replayed. Lengths are in the script's own units, which only ratios are free of."""

    index: int
    sensitivity: float  # The most that one record moved the sum.
    noise: float  # The usual standard deviation on a coordinate.
    multiplier: float | None  # None without noise.
    error: float = 0.0  # The multiplier's relative standard error.
    is_resolved: bool = True  # The shift is well above the rounding of the weights.
    is_scaled: bool = True  # Gradients were also made larger and smaller.
    lone_multipliers: list[float | None] = Field(default_factory=list)  # For huge gradients in a small batch.
    by_tensor: list[list[float]] = Field(default_factory=list)  # The lengths of their parts.
    heard: float | None = None  # The noise multiplier that an accountant was told of for this step.
    rows_per_record: int = 1
    noised_updates: int = 1  # Of each weight, for one batch.
    coordinates: int = 0
    effect: float | None = None  # A huge gradient's on the update, in a step that drew so many `records`.
    records: int | None = None
    properties: Properties = Field(default_factory=Properties)


class Batches(Record):
    """Those that were drawn from one data set in one way."""

    sizes: list[int]
    population: int | None
    is_permuted: bool  # No record comes twice in an epoch.
    kind: str | None = None  # Of the draw. Without one, the sizes are those of the model's input.
    rate: float | None = None  # The highest chance of a record's coin.
    heard_rate: float | None = None
    most_draws: int = 1  # For one step.
    most_uses: int | None = None  # Of one record.
    has_duplicates: bool = False
    repeats: int = 0  # Batches that had been drawn before.


class Data(Record):
    """The steps on one set of records."""

    steps: int
    most_uses: int | None
    accountants: list[int]  # Those that heard of them, in turn.
    is_continued: bool  # One took over the weights that another had paid for.
    batches: list[Batches]


class Bare(Record):
    """Updates without noise, in a run that has others with it."""

    first: int
    updates: int
    is_before: bool  # The first noised step.
    is_private: bool | None  # They were on records that noised steps use too.


class Accountant(Record):
    """`history` holds any restored steps too, and `plan` those that the noise was chosen for."""

    heard: int
    history: list[Steps]
    plan: Steps | None = None

    @property
    def steps(self) -> int:
        """All that it counts."""
        return sum(steps for _, _, steps in self.history)


class ScriptClaim(Record):
    """What the script's Opacus objects or `PrivateLoop` say."""

    library: Literal["opacus", "dpaudit"] = "opacus"
    noise_multiplier: float | None = None
    clip: float | None = None
    delta: float | None = None
    accountants: list[Accountant] = Field(default_factory=list)
    stored_steps: int = 0  # In the history of a checkpoint that the script opened.
    has_engine: bool = False
    was_stepped: bool = False  # The private optimizer, as opposed to the one that it wraps.


class Observation(Record):
    """`lines` holds where the script draws its batches, runs the model, draws the noise, seeds and steps."""

    ending: Literal["stopped", "finished", "crashed", "unfollowed"]
    reason: str | None = None
    updates: int = 0
    has_gradients: bool = False
    is_followed: bool = True  # Each of its ways of training was probed.
    has_unfollowed_rounds: bool = False  # Local steps are noised together, and no draw of their users was found.
    probes: list[Probe] = Field(default_factory=list)
    data: list[Data] = Field(default_factory=list)
    bare: list[Bare] = Field(default_factory=list)
    repeated_noise: int | None = None  # The first step whose noise had been drawn before.
    is_tuned_on_data: bool = False  # Gradients of the private records set the noise's size before training.
    is_scaled_on_data: bool = False  # The private records were scaled by their own statistics before training.
    is_steered_by_data: bool = False  # A scheduler is given a figure of the batches, without noise.
    has_unrun_workers: bool = False  # A streaming loader has several, and only one was run.
    claim: ScriptClaim = Field(default_factory=ScriptClaim)
    lines: dict[str, str] = Field(default_factory=dict)
    uses_closure: bool = False
