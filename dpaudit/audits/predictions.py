"""Disparity from a table of predictions, made by any framework. Nothing here imports torch."""

import numpy as np

from dpaudit.audits.disparity import Baseline, DisparityResult, measure_disparity
from dpaudit.config import Settings
from dpaudit.data.column import MISSING, Column, concatenate, tidy
from dpaudit.data.groups import read_groups
from dpaudit.data.table import Table
from dpaudit.data.table_reader import read_table
from dpaudit.data.table_source import labelled_rows, read_classes
from dpaudit.errors import InputError, listing
from dpaudit.evaluation.examples import Examples
from dpaudit.privacy.plan import Privacy


def disparity_of_predictions(path: str, settings: Settings) -> DisparityResult:
    if not settings.label or not settings.prediction:
        raise InputError("--predictions needs --label COL and --prediction COL, to name those two columns.")
    if settings.twin or settings.baseline:
        raise InputError("--twin and --baseline need a model. With --predictions, use --baseline-prediction COL.")
    asked = {"--prediction": settings.prediction, "--baseline-prediction": settings.baseline_prediction}
    wanted = [settings.label, *filter(None, asked.values()), *settings.group, *settings.bin]
    table = read_table(path, settings, wanted, only_wanted=True)
    notes = table.notes
    table, labels = labelled_rows(table, table.find(settings.label, "--label"), settings.keep_case, notes)
    columns = [_predicted(table, table.find(name, flag), labels, settings) for flag, name in asked.items() if name]
    classes = settings.classes or _classes(labels, columns, settings, notes)
    label, prediction, *baseline = (column.lookup(classes, settings.keep_case) for column in (labels, *columns))
    for column, codes in zip((labels, *columns), (label, prediction, *baseline), strict=True):
        if (codes < 0).any():
            raise InputError(f"{table.name} holds {listing(column.take(codes < 0).present())}, which --classes lacks.")
    right = baseline[0] == label if baseline else None
    examples = Examples(classes, label, read_groups(table, settings, notes), prediction, baseline_correct=right)
    summary = Baseline(kind="predictions", accuracy=right.mean()) if right is not None else None
    section = measure_disparity(examples, settings.positive, summary, notes)
    return DisparityResult(
        **section.fields(),
        warnings=notes,
        privacy=Privacy.unknown("only the model's predictions were given"),
        setup={"predictions": table.name, "test rows": f"{len(table):,}"},
    )


def _predicted(table: Table, header: str, labels: Column, settings: Settings) -> Column:
    if settings.threshold is None:
        values, is_text = table.parse(header)
        has_fractions = not is_text.any() and (np.nan_to_num(values, posinf=0, neginf=0) % 1).any()
        if has_fractions and len(labels.names) == 2 and (table.columns[header].lookup(labels.names) < 0).any():
            raise InputError(f"Column {header!r} holds scores, not classes. Pass --threshold 0.5, or your own.")
        column = read_classes(table, header, settings.keep_case, table.notes)
        missing = column.lookup([MISSING]) == 0
    else:
        classes = settings.classes or list(labels.names)
        positive = Column.of([settings.positive or classes[-1]]).lookup(classes)[0]
        if len(classes) != 2 or positive < 0:
            raise InputError(f"--threshold needs two classes, one of them --positive; there are {listing(classes)}.")
        scores = table.numbers(header, "With --threshold, predictions must be scores.")
        column = Column(np.where(scores >= settings.threshold, positive, 1 - positive), tuple(classes))
        missing = np.isnan(scores)
    if missing.any():
        raise InputError(
            f"{table.name}, line {table.lines[missing.argmax()]}: {header!r} is missing, as in {missing.sum():,} rows "
            "in all. Leaving them out could flatter the model, so fill or remove them yourself."
        )
    return column


def _classes(labels: Column, predicted: list[Column], settings: Settings, notes: list[str]) -> list[str]:
    for column in predicted:
        unknown = column.lookup(labels.names, settings.keep_case) < 0
        if unknown.all():
            raise InputError(
                f"The predictions ({listing(column.names, 3)}) share no value with the labels "
                f"({listing(labels.names, 3)}). Write both with the same class names."
            )
        if unknown.any():
            notes.append(
                f"These predictions match no label, and count as wrong: {listing(column.take(unknown).present())}."
            )
    strangers = [column.take(column.lookup(labels.names, settings.keep_case) < 0) for column in predicted]
    extra = tidy(concatenate(strangers), "the predictions", settings.keep_case, []).present()
    return [*labels.names, *extra]
