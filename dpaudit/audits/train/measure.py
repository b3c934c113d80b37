"""Describing a run that has just ended."""

from dpaudit.audits.train.result import Training
from dpaudit.evaluation.slices import Slice, overall
from dpaudit.subject.training import Trained
from dpaudit.training.spec import SavingSpec


def describe_training(trained: Trained, saving: SavingSpec, measured: Slice | None = None) -> Training:
    """The run's test accuracy, recipe and files. `measured` is its overall slice, if that is known already."""
    training = Training(
        overall=measured or overall(trained.subject.examples),
        checkpoint=saving.out,
        train_seconds=trained.fitted.seconds,
        recipe=trained.fitted.recipe,
        engine=trained.fitted.engine,
    )
    return training.with_known(release=saving.release, heads=saving.heads)
