"""Pre-training on public data, and starting a private run from the result."""

from dataclasses import replace

from dpaudit import notices
from dpaudit.data.dataset import Dataset
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.training.building import new_model
from dpaudit.training.fit import fit
from dpaudit.training.plan import plan_fit
from dpaudit.training.spec import Compute, RecipeChoice, TrainingSpec
from dpaudit.training.stages import Inheritance
from dpaudit.training.start import Start
from dpaudit.training.transfer import Donor


def pretrain(public: Dataset, asked: TrainingSpec) -> Donor:
    """The same network, trained without privacy on the public rows by the default recipe."""
    plain = TrainingSpec(
        model=replace(asked.model, init=None, backbone=None, tune=None),
        recipe=RecipeChoice(optimizer=asked.recipe.optimizer),
        is_private=False,
        compute=Compute(asked.compute.device),
        seed=asked.audit_seed,
        code=asked.code,
    )
    with notices.ignored():  # They would be about the public rows.
        model = new_model(public, plain)
        fit(plan_fit(Start(public, model), plain))
    return Donor.of(model)


def start_from_donor(dataset: Dataset, donor: Donor | None, asked: TrainingSpec) -> Start:
    """A new model, with the donor's weights if there is one."""
    model = new_model(dataset, asked.with_model(tune=None))
    if model.spec.preprocessing:
        # Pre-trained weights fit the encoding that they were trained on, which is the one that the data gives.
        if asked.preprocessing:
            raise InputError("--preprocessing private cannot go with pre-training on --public-data. Leave it out.")
        model = new_model(dataset, replace(asked.with_model(tune=None), preprocessing="data"))
    if donor is None:
        return Start(dataset, model)
    donor.give_to(model)
    model = Classifier(model.spec.replace(head_only=asked.model.tune == "head"), model.steps, model.net)
    return Start(dataset, model, Inheritance(caveats=(notices.caveat("public-start"),)), is_pretrained=True)
