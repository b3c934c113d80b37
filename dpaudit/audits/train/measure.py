"""Describing a run that has just ended."""

from dpaudit.audits.train.result import Training
from dpaudit.evaluation.slices import overall
from dpaudit.subject.training import Trained
from dpaudit.training.spec import SavingSpec


def describe_training(trained: Trained, saving: SavingSpec) -> Training:
    """The run's test accuracy, recipe and files."""
    training = Training(
        overall=overall(trained.subject.examples),
        checkpoint=saving.out,
        train_seconds=trained.fitted.seconds,
        recipe=trained.fitted.recipe,
        engine=trained.fitted.engine,
    )
    return training.with_known(release=saving.release, heads=saving.heads)
