"""The options of the commands that measure or compute privacy itself."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dpaudit.config.declaring import Options, option
from dpaudit.config.values import CommaListed, Count, Distinct, Listed, Number, OpenShare, Positive, Share, Text

_LONG_NAMES = {"population": "p", "shadow": "s", "reference": "r", "distillation": "d"}


def _attack_name(value: Any) -> Any:
    name = str(value).strip().lower()
    return _LONG_NAMES.get(name, name)


AttackName = Annotated[Literal["rmia", "lira", "p", "s", "r", "d", "all"], BeforeValidator(_attack_name)]


class MembershipOptions(Options):
    """Membership inference"""

    attack: Annotated[list[AttackName], CommaListed] = option(
        [], "NAME", "RMIA (the default), LiRA, P, S, R, D or all. Repeats."
    )
    references: Annotated[int, Field(ge=0, le=256)] = option(4, "N", "Reference models to train. They are cached.")


class CanaryOptions(Options):
    """Canaries"""

    canary_kind: Literal["gradient", "input"] = option(
        "gradient", "gradient|input", "input mislabels test rows and sees only the final model; it is far weaker."
    )
    canaries: Annotated[int, Field(ge=50, le=100_000)] | None = option(
        None, "N", "By default 40,000 gradient or 1,000 input canaries."
    )


class ScriptOptions(Options):
    """Verifying a script"""

    args: Annotated[list[Text], Listed] = option(
        [], None, "The script's own arguments. On the command line they follow `--`."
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
