"""One arm of a comparison of pre-training with training from scratch: its data and its starting model."""

from dataclasses import dataclass, replace

from dpaudit.audits.public_data import shifted
from dpaudit.audits.train import starting_point
from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset, Source
from dpaudit.models.classifier import Classifier
from dpaudit.training.building import new_model, untrained_copy
from dpaudit.training.continuing import Start
from dpaudit.training.run import train_model
from dpaudit.training.transfer import Donor


def pretrain(public: Dataset, settings: Settings, shift: float) -> Donor:
    """A model trained without privacy on the shifted public rows."""
    public = replace(public, train=shifted(public.train, public.layout, shift, settings))
    shared = ("arch", "width", "optimizer", "device", "mean", "std", "outputs", "initialisation")
    options = {name: getattr(settings, name) for name in shared if settings.given(name)}
    return Donor.of(train_model(public, Settings(no_privacy=True, seed=settings.audit_seed, **options)).model)


def from_donor(dataset: Dataset, donor: Donor | None, settings: Settings) -> Classifier:
    """A new model, with the donor's weights if there is one."""
    model = new_model(dataset, settings.replace(tune=None), [])
    if donor is None:
        return model
    donor.give_to(model)
    return Classifier(model.spec.model_copy(update={"head_only": settings.tune == "head"}), model.steps, model.net)


@dataclass(frozen=True)
class Given:
    """Weights from --init or --backbone. Their own data is out of reach, so shifts apply to the private data."""

    start: Start

    @classmethod
    def load(cls, source: Source, settings: Settings, notes: list[str]) -> "Given":
        return cls(starting_point(source, settings.replace(arch=None) if settings.backbone else settings, notes))

    def dataset(self, shift: float, settings: Settings) -> Dataset:
        data = self.start.dataset
        train, test = (shifted(rows, data.layout, shift, settings) for rows in (data.train, data.test))
        return replace(data, train=train, test=test)

    def scratch(self, settings: Settings, seed: int) -> Classifier:
        """A backbone is too large to train privately from scratch, so it is compared with --arch."""
        model = self.start.model
        if model.spec.backbone:
            return new_model(self.start.dataset, settings.replace(backbone=None, init=None, tune=None), [])
        whole = Classifier(model.spec.model_copy(update={"head_only": False}), model.steps, model.net)
        fresh = untrained_copy(whole, seed)
        return fresh.requires_grad_()
