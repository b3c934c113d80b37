"""The options that would train a checkpoint again."""

from typing import Any

from dpaudit.config import Settings
from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError
from dpaudit.training.checkpoint import Stored, open_stored

_RECIPE = ("steps", "batch_size", "lr", "momentum", "optimizer", "weight_decay", "average")
_REMEDIES = ("clipping", "freeze", "freeze_at", "balance", "class_weight", "adversarial")


def options_of_checkpoint(path: str, settings: Settings) -> dict[str, Any]:
    """Its data, network, recipe and ε, as config keys."""
    stored = open_stored(path, settings.arch, settings.trust)
    recipe, privacy = stored.recipe, stored.privacy
    if recipe is None or stored.provenance is None:
        raise InputError(
            f"{path} is a release, or lacks its private file. Name a checkpoint with that, or pass train's options."
        )
    if privacy.epsilon is None:
        raise InputError(f"{path} has no ε to repair it at: {privacy.reason}.")
    if stored.earlier:
        raise InputError(f"{path} was trained from another model. Leave it out, and pass train's options with --init.")
    if (recipe.loss and not settings.loss) or (recipe.optimizer == "own" and not settings.given("optimizer")):
        raise InputError(f"{path} was trained with your own loss or optimizer. Pass that --loss or --optimizer again.")
    found = stored.provenance.spec.model_dump(mode="json", exclude_unset=True, exclude={"by_position"})
    found |= {"epsilon": privacy.epsilon, "delta": privacy.delta, "clip": privacy.max_grad_norm}
    found |= {name: getattr(recipe, name) for name in _RECIPE}
    found |= recipe.model_dump(include=set(_REMEDIES), exclude_defaults=True)
    if recipe.adapt_rate:
        found["adapt_rate"] = recipe.adapt_rate
    if recipe.augment:
        found |= {"augment": recipe.views, "augment_with": recipe.augment}
    if recipe.batches == "cyclic":
        found["hidden_state"] = True
    return found | _model_options(stored, path, settings)


def _model_options(stored: Stored, path: str, settings: Settings) -> dict[str, Any]:
    spec = stored.model.spec
    found: dict[str, Any] = spec.model_dump(include={"width", "initialisation", "logits"}, exclude_none=True)
    if spec.backbone:
        if not settings.backbone:
            raise InputError(f"{path} does not hold the name of its backbone. Pass the same --backbone again.")
        found |= {"backbone_size": spec.backbone.size, "tune": "head" if spec.head_only else "all"}
    else:
        found["arch"] = spec.arch
    if spec.text_encoder:
        found["backbone"] = spec.text_encoder.name
    if (spec.mean or spec.std) and (spec.mean, spec.std) != kind_of(spec.layout).default_normalisation(spec.layout):
        found |= {"mean": spec.mean, "std": spec.std}
    # Up to format 3, --sigma chose the exact preprocessing unasked.
    if stored.format_version > 3 and not any(caveat.code == "public-facts" for caveat in stored.privacy.notices):
        found["preprocessing"] = "data"
    return found | ({"centring": "always"} if spec.centring else {})
