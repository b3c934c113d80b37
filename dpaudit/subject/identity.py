"""What exactly was audited, so that a report can be signed."""

import os

from dpaudit.data.dataset import Dataset
from dpaudit.data.sources import is_builtin
from dpaudit.data.table import header_key
from dpaudit.files import sha256_of
from dpaudit.models.classifier import Classifier

_MOST_FEATURES = 60


def identity(model: Classifier, model_name: str, dataset: Dataset) -> dict[str, str]:
    """The task, the data and the hashes, as lines of a report's settings."""
    layout = dataset.layout
    lines = {"label": layout.label or "the data's own classes", "features": _features(dataset)}
    if dataset.test.groups:
        inputs = set(map(header_key, layout.column_names))
        uses = {
            title: "an input too" if header_key(title) in inputs else "not an input" for title in dataset.test.groups
        }
        if not layout.column_names:  # An array's columns have no names to tell by.
            uses = dict.fromkeys(uses, "given apart from the inputs")
        lines["groups"] = ", ".join(f"{title} ({use})" for title, use in uses.items())
    if len(dataset.train):
        lines |= _file("training data", dataset.name)
    lines |= _file("test data", dataset.test_name or dataset.name)
    if digest := sha256_of(model_name):
        return lines | {"model SHA-256": digest}
    return lines | {"weights' SHA-256": model.digest()}


def _features(dataset: Dataset) -> str:
    names = dataset.layout.column_names
    if not names:
        return f"{dataset.layout.kind} of shape {' × '.join(map(str, dataset.layout.shape))}"
    rest = f" and {len(names) - _MOST_FEATURES:,} more" if len(names) > _MOST_FEATURES else ""
    return ", ".join(names[:_MOST_FEATURES]) + rest


def _file(role: str, name: str) -> dict[str, str]:
    digest = None if is_builtin(name) else sha256_of(name)
    return {role: name.removeprefix(os.getcwd() + os.sep)} | ({f"{role} SHA-256": digest} if digest else {})
