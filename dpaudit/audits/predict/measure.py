"""Scoring unlabelled records with a checkpoint or a release."""

from typing import Any

import numpy as np

from dpaudit.audits.predict.result import PredictResult, as_csv
from dpaudit.data import unlabelled
from dpaudit.data.arrays import as_array, named_arrays
from dpaudit.data.dataset import Layout, Rows
from dpaudit.data.frames import is_frame, table_of_frame
from dpaudit.data.spec import DataSpec
from dpaudit.data.table import Table
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import predict
from dpaudit.files import check_outputs, write_atomically
from dpaudit.models.personal import PersonalHeads
from dpaudit.subject.spec import OpeningSpec
from dpaudit.training.checkpoint import open_stored
from dpaudit.training.devices import find_device
from dpaudit.training.spec import SavingSpec


def predict_rows(path: str, spec: OpeningSpec, out: str | None, records: Any = None) -> PredictResult:
    """`records` is a data frame or an array, in place of the data that `spec` names."""
    stored = open_stored(path, spec.stated.model.arch, spec.stated.model.trust)
    stored.model.use_encoder(spec.stated.model.backbone)
    model, data = stored.model, spec.data
    if stored.provenance:
        check_outputs([out] if out else [], stored.provenance.files)
        trained = stored.provenance.spec
        inherited = {"keep_case": trained.keep_case, "pad": trained.pad, "pad_with": trained.pad_with}
        data = data.replace(**{key: value for key, value in inherited.items() if key not in data.model_fields_set})
    if model.spec.personal:
        if not data.user:
            raise InputError("This model has a head for each user. Name each row's user with --user.")
        model.heads = PersonalHeads.load(spec.heads or SavingSpec.heads_beside(path), model.digest())
    rows, origin = _records(records, data, model.spec.layout)
    examples = predict(model, rows, find_device(spec.stated.compute.device))
    assert examples.scores is not None
    classes = examples.classes
    predictions = [classes[index] for index in examples.prediction]
    result = PredictResult(
        n=len(rows),
        classes=classes,
        counts=np.bincount(examples.prediction, minlength=len(classes)).tolist(),
        privacy=stored.privacy,
        setup={"model": path},
    )
    if out is None:
        table = origin if isinstance(origin, Table) else None
        places = origin.lines.tolist() if isinstance(origin, Table) else origin
        return result.replace(table=table, rows=places, predictions=predictions, probabilities=examples.scores.tolist())
    text = as_csv(classes, origin, predictions, (row.tolist() for row in examples.scores))
    write_atomically(out, text.encode())
    return result.replace(file=out)


def _records(records: Any, data: DataSpec, layout: Layout) -> tuple[Rows, Table | list[Any]]:
    if records is None:
        if not data.names_data:
            raise InputError("Name the rows to score with --data FILE, or --data - for standard input.")
        return unlabelled.read_unlabelled(data, layout)
    if not layout.column_names:
        source = unlabelled.source_of_array(named_arrays(records, layout) or as_array(records), data, "x")
        rows = unlabelled.rows_of_source(source, data, layout)
    elif is_frame(records):
        table = table_of_frame(records, [*layout.column_names, *filter(None, [data.user])])
        rows = unlabelled.rows_of_table(table, data, layout)
    else:
        raise InputError("A table model takes a DataFrame, since its columns match by name.")
    return rows, list(range(len(rows)))
