"""The options of training."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dpaudit.config.declaring import Options, option
from dpaudit.config.values import (
    CommaListed,
    Count,
    Decay,
    Distinct,
    Mapped,
    NonNegative,
    Numbers,
    OpenShare,
    PathText,
    Positive,
    Text,
)


def _known_or_own(*names: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if ":" in value:
            return value
        if (name := value.strip().lower().replace("_", "-")) not in names:
            raise ValueError(f"it should be {', '.join(map(repr, names))} or file.py:name")
        return name

    return check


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
    logits: Text | None = option(
        None, "KEY", "Where its scores are, if it returns several: a position, key or attribute."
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


class RecipeOptions(Options):
    """Training"""

    epochs: Positive | None = option(None, "N", "Expected passes over the data.")
    steps: Count | None = option(None, "N", "The number of steps, in place of --epochs.")
    batch_size: Count | None = option(None, "N", "The expected size of a Poisson batch.")
    lr: Positive | None = option(None, "RATE", "The learning rate. The default follows the noise.")
    momentum: Decay | None = option(None, "M", "SGD's momentum, or Adam's first decay rate.")
    optimizer: Annotated[Text, AfterValidator(_known_or_own("sgd", "adam", "adamw"))] = option(
        "sgd", "NAME", "sgd, adam, adamw, or file.py:name for a function from the parameters to your own."
    )
    loss: Annotated[Text, AfterValidator(_known_or_own("cross-entropy"))] | None = option(
        None, "NAME", "cross-entropy, the default, or file.py:name for your own, which takes the output and the labels."
    )
    weight_decay: NonNegative = option(0.0, "W", "The L2 penalty.")
    average: Decay | None = option(
        None, "DECAY", "Keep a moving average of the weights, such as 0.99; 0 keeps the last. Costs no ε."
    )
    engine: Literal["auto", "fast", "opacus", "single"] = option(
        "auto", "NAME", "What clips the gradients: fast, opacus or single. auto takes the first that applies."
    )
    chunk_size: Count | None = option(None, "N", "Records computed at once. Changes memory and speed only.")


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
    init: PathText | None = option(None, "MODEL", "Start from this model. Its ε is added to this run's.")
    other_people: bool = option(False, "", "The --init model saw none of these people, so its ε is not added.")
    backbone: PathText | None = option(
        None, "NAME", "A timm model, or with --text an encoder: its name on the hub, or a folder."
    )
    backbone_size: Annotated[int, Field(ge=32, le=1024)] | None = option(
        None, "PIXELS", "The size at which the backbone sees images. By default at most 160."
    )
    tune: Literal["head", "all"] | None = option(
        None, "head|all", "The layers to fine-tune. By default all for --init, and the head for --backbone."
    )
    local_steps: Annotated[Count, Field(le=100)] | None = option(
        None, "N", "For --personal-heads: each user's steps in a round. By default 3."
    )
    hidden_state: bool = option(False, "", "Train a regularised logistic model under the hidden-state bounds.")
    feature_norm: Annotated[Positive, Field(le=1e6)] = option(
        1.0, "R", "For --hidden-state: the length that features are scaled to."
    )


class SaveOptions(Options):
    """Saving"""

    out: PathText | None = option(
        None, "PATH", "The file to write: for train, by default model.pt. For scaffold, a folder."
    )
    release: PathText | None = option(None, "PATH", "Also write a safetensors file to share, if no gate stops it.")
    resume: bool = option(False, "", "Finish the interrupted run that was writing to --out.")
    save_every: NonNegative = option(60.0, "SECONDS", "How often a private run saves itself for --resume.")
