"""The functions that make, use and share a model: `train`, `predict`, `export`, `card` and `load_model`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from dpaudit.api.call import File, Model, Split, calling
from dpaudit.api.options import GATED, GATED_ON_ACCURACY, takes
from dpaudit.config.commands import (
    RunOptions,
    SaveOptions,
)
from dpaudit.config.run import TRAINING, DecisionOptions
from dpaudit.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from dpaudit.api import keywords
    from dpaudit.audits.card import CardResult, ExportResult
    from dpaudit.audits.predict.unusual import PredictResult
    from dpaudit.studies.train import TrainResult

_EXPORTS = (".safetensors", ".onnx", ".sql")


@takes("min_cell", *TRAINING, SaveOptions, "account", DecisionOptions, *GATED_ON_ACCURACY)
def train(
    model: Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    test: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Train],
) -> TrainResult:
    """Train a copy of `model`, or a built-in architecture. The result's `model` is the trained classifier.

        result = dpaudit.train(None, frame.drop(columns="paid"), frame["paid"], group="sex", epsilon=1)

    `x` and `y` are the training rows. `test=(x, y)` gives test rows; otherwise some are held out.
    Nothing is saved unless `out=` or `release=` is given.
    """
    with calling("train", options, config, model, accountant) as call:
        call.use_training_rows(x, y, groups, test, transformer)
        trained = call.train()
        from dpaudit.audits.disparity import disparity_of
        from dpaudit.audits.figures import Figures
        from dpaudit.studies.train import TrainResult, describe_training

        subject = trained.subject
        disparity = disparity_of(subject, call.settings.replace(top_share=None))  # At the stored threshold.
        training = describe_training(trained, call.saving, disparity)
        result = TrainResult(**training.fields(), **subject.common()).holding(subject.model.cpu())
        return call.finish(result, Figures(subject.privacy, disparity=disparity))


@takes(
    *("data", "image", "out", "columns", "separator", "decimal", "encoding", "sheet", "keep_case", "user", "heads"),
    *("channels", "bounds", "pad", "pad_with", "arch", "backbone", "trust", "allow_unusual", "reasons", "device"),
    *("text", "task", "classes"),
    DecisionOptions,
    RunOptions,
)
def predict(
    model: File, x: Any = None, *, config: File | None = None, **options: Unpack[keywords.Predict]
) -> PredictResult:
    """Score `x`, a DataFrame, dataset or array, with the checkpoint or release at the path `model`."""
    with calling("predict", options, config, model) as call:
        call.claim(call.settings.out)
        from dpaudit.audits.predict import predict_rows
        from dpaudit.data.hugging_face import is_dataset

        if is_dataset(x):
            call.use_datasets({"data": x}, as_x=True)
            x = None
        settings = call.settings
        prints = call.is_command_line and not settings.as_json
        return call.finish(predict_rows(call.model_path(), settings, x, prints))


@takes("out", "arch", "backbone", "trust", "keep_case", "account", *GATED)
def export(model: File, config: File | None = None, **options: Unpack[keywords.Export]) -> ExportResult:
    """Write the checkpoint or release at the path `model` as `out`. It needs no data.

    A `.safetensors` file is a release. An `.onnx` or `.sql` file scores rows without dpaudit.
    A folder holds a fine-tuned transformer for transformers and peft.
    """
    with calling("export", options, config, model) as call:
        out = call.settings.out
        is_folder = out is not None and _names_folder(out)
        if out and is_folder:
            call.claim_folder(out)
        else:
            call.claim(out)
        if out is None or not (is_folder or Path(out).suffix.lower() in _EXPORTS):
            raise InputError(
                "Name the file to write with --out. End it with .safetensors, .onnx or .sql, or with / for a folder."
            )
        from dpaudit.api.judging import Release
        from dpaudit.audits.card import ExportResult
        from dpaudit.audits.export import exported
        from dpaudit.audits.export.as_folder import as_folder
        from dpaudit.audits.figures import Figures
        from dpaudit.report.pages import render_markdown

        path, run = call.model_path(), call.settings.run_config()
        content, privacy = as_folder(path, run.model, render_markdown) if is_folder else exported(path, out, run)
        call.releases.append(Release(out, content, privacy))
        result = ExportResult(release=out, privacy=privacy, setup={"model": path})
        return call.finish(result, Figures(privacy))


def _names_folder(out: str) -> bool:
    suffix = Path(out).suffix.lower()
    return out.endswith(("/", os.sep)) or not suffix or (suffix not in _EXPORTS and os.path.isdir(out))


@takes("account", *GATED)
def card(model: File, config: File | None = None, **options: Unpack[keywords.Card]) -> CardResult:
    """The privacy statement of the checkpoint or release at the path `model`."""
    with calling("card", options, config, model) as call:
        from dpaudit.audits.card import card_of
        from dpaudit.audits.figures import Figures

        result = card_of(call.model_path())
        return call.finish(result, Figures(result.privacy))


def load_model(path: File, arch: str | None = None, backbone: File | None = None, trust: bool = False) -> nn.Module:
    """The classifier in a checkpoint or release. `arch` names your factory, if it was trained with one.

    `backbone` is where its base or text encoder is, if that has moved. `trust` lets code that the file names run.
    """
    from dpaudit.training.checkpoint import open_stored

    return open_stored(os.fspath(path), arch, trust, os.fspath(backbone) if backbone else None).model
