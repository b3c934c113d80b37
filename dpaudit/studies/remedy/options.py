"""From a checkpoint to the options that would train it again, and from a repair to its config."""

import os
from typing import Any

import yaml

from dpaudit.config.run import TRAINING, DecisionOptions, TrainingConfig
from dpaudit.config.settings import Settings, build_settings, without_rivals
from dpaudit.data.kinds import kind_of
from dpaudit.engine.mechanism import Recipe
from dpaudit.errors import InputError
from dpaudit.privacy.statement import default_delta
from dpaudit.studies.remedy.candidates import TIED_TO_THE_NETWORK
from dpaudit.studies.remedy.result import Repair
from dpaudit.training.checkpoint import Stored, open_stored
from dpaudit.training.defaults import complete_recipe, private_learning_rate

_RECIPE = ("steps", "batch_size", "lr", "momentum", "optimizer", "weight_decay", "average")
_REMEDIES = ("clipping", "freeze", "freeze_at", "balance", "class_weight", "adversarial")


def with_stored_options(path: str, settings: Settings) -> Settings:
    """The settings, over the options of the checkpoint at `path`."""
    given = _given(settings)
    stored = _options_of_checkpoint(path, settings)
    return build_settings(without_rivals(stored, given) | given).holding(settings.objects)


def config_text(settings: Settings, repair: Repair) -> str:
    """The config that trains the repaired model. It holds no seed, which would let its reader remove the noise."""
    replaced = {"trust", *((*TIED_TO_THE_NETWORK, "width") if "arch" in repair.options else ())}
    options = {
        key: value
        for key, value in _given(settings).items()
        if key in (*TRAINING, *DecisionOptions.model_fields) and key not in replaced
    }
    changes = repair.options | ({"epsilon": repair.after.privacy.epsilon} if settings.sigma else {})
    options = without_rivals(options, changes) | changes
    if settings.account:  # Training by this config is one more run on the same people.
        options["account"] = os.path.abspath(settings.account)
    header = (
        f"# The recipe that dpaudit remedy chose: {repair.chosen or 'no change'}. Use it with dpaudit train --config.\n"
    )
    return header + yaml.safe_dump(options, allow_unicode=True, sort_keys=False)


def _given(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True, by_alias=True)


def _options_of_checkpoint(path: str, settings: Settings) -> dict[str, Any]:
    """Its data, network, recipe and ε, as config keys."""
    stored = open_stored(path, settings.arch, settings.trust, settings.backbone)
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
    for name in _following_the_count(stored, recipe):
        del found[name]
    found |= recipe.model_dump(include={*_REMEDIES, "warmup", "decay"}, exclude_defaults=True)
    layout = stored.model.spec.layout
    if layout.decision:
        found["threshold"] = layout.decision.threshold
        found |= {"positive": layout.classes[0]} if layout.classes and layout.decision.positive == 0 else {}
    if recipe.adapt_rate:
        found["adapt_rate"] = recipe.adapt_rate
    if recipe.augment:
        found |= {"augment": recipe.views, "augment_with": recipe.augment}
    if recipe.batches == "cyclic":
        found["hidden_state"] = True
    return found | _model_options(stored, path, settings)


def _following_the_count(stored: Stored, recipe: Recipe) -> list[str]:
    """The values that were defaults for that run's number of rows. A new run takes them from its own noisy count."""
    privacy, spec = stored.privacy, stored.model.spec
    if not (privacy.batch_size and privacy.sample_rate and privacy.noise_multiplier and privacy.max_grad_norm):
        return []
    units = round(privacy.batch_size / privacy.sample_rate)
    usual = {
        "batch_size": complete_recipe(TrainingConfig(), spec, units, privacy.unit).batch_size,
        "steps": complete_recipe(TrainingConfig(batch_size=recipe.batch_size), spec, units, privacy.unit).steps,
        "lr": private_learning_rate(recipe, spec, privacy.noise_multiplier, privacy.max_grad_norm),
    }
    names = [name for name, value in usual.items() if getattr(recipe, name) == value]
    return [*names, "delta"] if privacy.delta == default_delta(units) else names


def _model_options(stored: Stored, path: str, settings: Settings) -> dict[str, Any]:
    spec = stored.model.spec
    found: dict[str, Any] = spec.model_dump(include={"width", "initialisation", "logits"}, exclude_none=True)
    if spec.backbone:
        if not settings.backbone:
            raise InputError(f"{path} does not hold the name of its backbone. Pass the same --backbone again.")
        found |= {"backbone_size": spec.backbone.size, "tune": "head" if spec.head_only else "all"}
    elif base := spec.pretrained:
        found |= {"backbone": base.name} | base.model_dump(include={"tune", "rank"})
        found |= {"backbone_size": base.pixels.size} if base.pixels else {}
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
