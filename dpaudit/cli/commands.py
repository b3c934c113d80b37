"""Each command's help and options."""

from dataclasses import dataclass

from dpaudit import config as o

CORE, MORE, PRIVACY = "Train and audit", "Explore", "Audit the privacy itself"


def fields(*groups: type[o.Options] | str) -> tuple[str, ...]:
    names = [name for group in groups for name in ([group] if isinstance(group, str) else group.model_fields)]
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Command:
    """Runs the function of its name in `dpaudit.audits.commands`."""

    name: str
    question: str
    example: str
    options: tuple[str, ...]
    argument: str | None = None  # As help shows it: optional in brackets.
    panel: str = CORE


_ALWAYS = ("policy", "point_estimates", "max_epsilon", o.RunOptions)
_JUDGED = ("min_accuracy", "max_gap", *_ALWAYS)
_DATA = (o.SourceOptions, o.ColumnOptions)
_TRAINING = (*_DATA, o.ModelOptions, o.PrivacyOptions, o.RecipeOptions, o.RemedyOptions, o.UserOptions)
_LOADING = (*_DATA, "arch", "mean", "std", "outputs", "heads", "trust", "delta", "user")
_TWIN = (o.BaselineOptions, "epochs", "steps", "batch_size")

COMMANDS = (
    Command(
        "train",
        "Train with DP-SGD; what ε was spent?",
        "train --data adult.csv --label Salary --group sex --epsilon 1",
        fields(*_TRAINING, o.SaveOptions, *_JUDGED),
    ),
    Command(
        "disparity",
        "Which classes and groups are served worse, and how much of that is due to privacy?",
        "disparity model.pt --twin",
        fields(*_TWIN, o.DisparityOptions, o.PredictionOptions, *_LOADING, *_JUDGED),
        "[MODEL]",
    ),
    Command(
        "fnr",
        "Feature-to-noise ratio: whose features drown in the noise? Without a model, before training.",
        "fnr --data digits --epsilon 1",
        fields(*_TRAINING, *_ALWAYS),
        "[MODEL]",
    ),
    Command(
        "attack",
        "How much accuracy survives an adversary, and for whom?",
        "attack model.pt --radius 2/255 --radius 8/255",
        fields(o.AttackOptions, *_LOADING, *_TWIN, "min_robust_accuracy", *_JUDGED),
        "MODEL",
    ),
    Command(
        "compare-pretrain",
        "Does public pre-training help or hurt at equal ε, as the data shifts?",
        "compare-pretrain --data digits --shift 0 --shift 90",
        fields(o.PretrainOptions, *_TRAINING, "radius", "norm", "attack_rows", o.ExecutorOptions, *_ALWAYS),
    ),
    Command(
        "audit",
        "All that applies, in one report, judged against a policy. Without a model, trains one first.",
        "audit model.pt --policy policy.yaml --report report.html",
        fields(
            o.AuditOptions,
            *_TRAINING,
            o.SaveOptions,
            o.BaselineOptions,
            o.DisparityOptions,
            o.AttackOptions,
            o.MembershipOptions,
            o.ExecutorOptions,
            o.GateOptions,
            *_ALWAYS,
        ),
        "[MODEL]",
    ),
    Command(
        "sweep",
        "How do these answers move with ε, σ or any other setting?",
        "sweep sample_configs/remedies.yaml --data digits --workers 2",
        fields(
            o.SweepOptions, "seeds", o.ExecutorOptions, *_TRAINING, o.AttackOptions, "twin_lr", o.GateOptions, *_ALWAYS
        ),
        "CONFIG",
        MORE,
    ),
    Command(
        "membership",
        "What leaks in practice, and about whom?",
        "membership model.pt --attack all --references 4",
        fields(
            o.MembershipOptions,
            *_LOADING,
            "sigma",
            "clip",
            "lr",
            "momentum",
            "optimizer",
            "epochs",
            "steps",
            "batch_size",
            o.ExecutorOptions,
            *_ALWAYS,
        ),
        "MODEL",
        PRIVACY,
    ),
    Command(
        "canary",
        "Is the claimed ε believable? Trains once with canaries, and exits 1 if they refute it.",
        "canary --epsilon 4",
        fields(o.CanaryOptions, *_TRAINING, *_ALWAYS),
        panel=PRIVACY,
    ),
    Command(
        "exposure",
        "Which records are most exposed?",
        "exposure --data digits --record 5 --report query.png",
        fields(o.ExposureOptions, *_DATA, o.RunOptions),
        panel=PRIVACY,
    ),
    Command(
        "budget",
        "What does a mechanism cost, with no training? KIND is dpsgd, hidden-state, shuffle, random-init or init.",
        "budget dpsgd --sigma 1 --sample-rate 0.01 --steps 1000 --delta 1e-5",
        fields(
            "sigma",
            "epsilon",
            "delta",
            "clip",
            "epochs",
            "steps",
            "batch_size",
            "lr",
            "momentum",
            "width",
            o.BudgetOptions,
            "data",
            "label",
            "drop",
            *_ALWAYS,
        ),
        "KIND",
        PRIVACY,
    ),
)
