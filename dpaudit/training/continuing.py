"""--init: going on from a stored model."""

from dataclasses import dataclass

from dpaudit.config import Settings
from dpaudit.data.assemble import assemble, checked_for_training
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.layout import classes_of
from dpaudit.errors import InputError
from dpaudit.models.backbones import fold_batch_norm
from dpaudit.models.classifier import Classifier, build_classifier
from dpaudit.models.factory import is_factory
from dpaudit.models.model_files import ModelFile, open_model_file
from dpaudit.privacy.foreign import foreign_privacy, read_history
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.building import new_model
from dpaudit.training.checkpoint import Stored, is_ours, restore
from dpaudit.training.devices import torch_seeded
from dpaudit.training.transfer import Donor, Inheritance, Stage, inherit


@dataclass(frozen=True)
class Start:
    dataset: Dataset
    model: Classifier
    inherited: Inheritance | None = None


def start_from(path: str, source: Source, settings: Settings, notes: list[str]) -> Start:
    if settings.backbone or settings.personal_heads or settings.hidden_state or settings.initialisation:
        raise InputError("--init cannot go with --backbone, --personal-heads, --hidden-state or --initialisation.")
    file = open_model_file(path, settings.trust)
    if is_ours(file):
        stored = restore(file, path, settings.arch, settings.trust)
        dataset, model = _from_ours(stored, source, settings)
        stages = stored.stages()
    else:
        dataset = checked_for_training(assemble(source, settings))
        model = _from_foreign(file, path, dataset, settings, notes)
        history = read_history(file.extras.get("privacy_accountant_state_dict"))
        privacy = foreign_privacy(history, settings.delta, {}, [])
        stages = [Stage(privacy.history, None, caveats=tuple(privacy.caveats))]
    unit = "user" if settings.has_users else "record"
    return Start(dataset, model, inherit(stages, dataset, unit, not settings.no_privacy))


def _from_ours(stored: Stored, source: Source, settings: Settings) -> tuple[Dataset, Classifier]:
    """The stored model's preprocessing is kept, since its weights mean nothing without it."""
    spec = stored.model.spec
    if spec.personal or (settings.arch not in (None, spec.arch) and not is_factory(settings.arch)):
        raise InputError(
            f"The --init model is a {spec.arch}{' with personal heads' * spec.personal}, which cannot change."
        )
    classes, caveats = classes_of(source, source.main, source.test or source.main, settings)
    if set(classes) <= set(spec.layout.classes):
        classes, caveats = spec.layout.classes, []
    elif not spec.is_builtin:
        raise InputError("The data has other classes than the --init model, whose own architecture fixes them.")
    layout = spec.layout.model_copy(update={"classes": classes, "label": settings.label})
    dataset = checked_for_training(assemble(source, settings, layout))
    head_only = settings.tune == "head" if settings.tune else spec.head_only
    spec = spec.model_copy(update={"layout": layout, "head_only": head_only})
    with torch_seeded(Randomness(settings.seed).torch_seed):
        if spec.is_builtin:
            model = build_classifier(spec)
            Donor.of(stored.model).give_to(model)
        else:
            net = fold_batch_norm(stored.model.net).requires_grad_()
            model = build_classifier(spec.model_copy(update={"folded": True}), net)
    return dataset.with_caveats(caveats), model


def _from_foreign(file: ModelFile, path: str, dataset: Dataset, settings: Settings, notes: list[str]) -> Classifier:
    wrapped = new_model(dataset, settings, notes, file.network(path, settings.arch))
    arch = settings.arch if is_factory(settings.arch) else "custom"
    spec = wrapped.spec.model_copy(update={"arch": arch, "folded": True, "head_only": settings.tune == "head"})
    return build_classifier(spec, fold_batch_norm(wrapped.net))
