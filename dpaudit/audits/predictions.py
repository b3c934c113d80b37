"""Disparity from a table of predictions, made by any framework. Nothing here imports torch."""

from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.audits.disparity import Baseline, DisparityResult, measure_disparity
from dpaudit.config.run import DataConfig
from dpaudit.config.settings import Settings, flag_of
from dpaudit.data.diagnostics import warn_of_repeated_people
from dpaudit.data.names import DASHES, MISSING, Column, concatenate, tidy
from dpaudit.data.table import Table
from dpaudit.data.table_files import read_table
from dpaudit.data.table_source import read_groups, read_users
from dpaudit.errors import InputError, listing
from dpaudit.evaluation.baselines import problem_of_given
from dpaudit.evaluation.examples import Examples
from dpaudit.files import sha256_of
from dpaudit.privacy.statement import Privacy
from dpaudit.tasks import task_of
from dpaudit.tasks.classes import MAX_CLASSES, labelled_rows, read_classes
from dpaudit.tasks.decisions import positive_index, top_rows
from dpaudit.tasks.regression import amounts_in

UNKNOWN_PRIVACY = Privacy.unknown("only the model's predictions were given")
_LARGEST_LOSS = 100  # More is a perplexity, or a sum over the tokens.


def read_predictions(settings: Settings) -> tuple[Settings, Table, list[str]]:
    """The completed settings, the table that --predictions names, and the headers of its predictions."""
    settings = _completed(settings)
    path, data = str(settings.predictions), settings.section(DataConfig)
    predicted = {"--prediction": str(settings.prediction)}
    if settings.baseline_prediction:
        predicted["--baseline-prediction"] = settings.baseline_prediction
    others = filter(None, [data.user, settings.score, settings.baseline_score])
    table = read_table(
        path, data, [*data.label, *predicted.values(), *data.group, *data.bin, *others], only_wanted=True
    )
    return settings, table, [table.find(name, flag) for flag, name in predicted.items()]


def tables_in(table: Table, headers: list[str], settings: Settings) -> tuple[Table, list[Examples]]:
    """The labelled rows, and a table of records for each of these columns of predictions."""
    task, data = task_of(settings), settings.section(DataConfig)
    read = _of_classes if task.has_classes else _of_amounts if task.has_label else _of_losses
    table, tables = read(table, headers, settings)
    users = read_users(table.columns[table.find(data.user, "--user")], table.name, data) if data.user else None
    warn_of_repeated_people(table, data.replace(categorical=[*data.categorical, *headers]), users)
    groups = read_groups(table, data)
    return table, [replace(each, groups=groups, users=users) for each in tables]


def disparity_of_predictions(settings: Settings) -> DisparityResult:
    """Read the table that --predictions names, and slice it."""
    settings, table, headers = read_predictions(settings)
    table, (examples, *baselines) = tables_in(table, headers, settings)
    baseline = None
    for other in baselines:
        examples = examples.beside(other)
        if problem := problem_of_given(other, examples):
            notices.warn("baseline-unfit", problem=problem)
        baseline = Baseline(kind="predictions", **other.headline).with_known(problem=problem)
    disparity = measure_disparity(examples, settings.positive, baseline)
    disparity = disparity.with_known(threshold=settings.threshold, top_share=settings.top_share)
    setup = {"predictions": table.name, "test rows": f"{len(table):,}"}
    if examples.task.has_label:
        setup["label"] = settings.label[0]
    if digest := sha256_of(str(settings.predictions)):
        setup["predictions SHA-256"] = digest
    if settings.threshold is not None:
        setup["positive class"] = f"{disparity.positive_class}, from a score of {settings.threshold:g}"
    return DisparityResult(**disparity.fields(), privacy=UNKNOWN_PRIVACY, setup=setup)


def _completed(settings: Settings) -> Settings:
    """The settings with what follows from the others filled in, if they suit the task."""
    task = task_of(settings)
    if task.has_probabilities and not task.has_classes:
        raise InputError("--predictions takes one label at a time. Leave out --task, and run it for each --label.")
    for name in ("score", "baseline_score", "threshold", "top_share", "positive", "classes"):
        if getattr(settings, name) not in (None, []):
            task.require_classes(flag_of(name))
    if settings.score and not settings.prediction:  # The scores then give the classes too.
        settings = settings.replace(
            prediction=settings.score,
            baseline_prediction=settings.baseline_prediction or settings.baseline_score,
            threshold=settings.threshold if settings.decides else 0.5,
        )
    if settings.baseline_score and not (settings.score and settings.baseline_prediction):
        raise InputError("--baseline-score needs --score, and beside --prediction also --baseline-prediction.")
    if not task.has_label and not settings.prediction:
        raise InputError("--predictions needs --prediction COL, to name the column of each text's loss.")
    if task.has_label and not (settings.label and settings.prediction):
        raise InputError("--predictions needs --label COL and --prediction COL, to name those two columns.")
    return settings


def _of_amounts(table: Table, headers: list[str], settings: Settings) -> tuple[Table, list[Examples]]:
    """The labelled rows, and a table of records for each column of predictions."""
    task, label = task_of(settings), table.find(settings.label[0], "--label")
    table = task.labelled_rows(table, [label], settings.section(DataConfig)).table
    observed, tables = amounts_in(table, label), []
    for header in headers:
        predicted = amounts_in(table, header)
        _refuse_missing(table, header, np.isnan(predicted))
        tables.append(Examples([], observed, {}, predicted, task=task))
    return table, tables


def _of_losses(table: Table, headers: list[str], settings: Settings) -> tuple[Table, list[Examples]]:
    """A language model's predictions are each text's loss."""
    tables = []
    for header in headers:
        losses = table.numbers(header, "With --task next-token, it must hold each text's loss.")
        _refuse_missing(table, header, np.isnan(losses))
        if (is_bad := (losses < 0) | (losses > _LARGEST_LOSS)).any():
            raise InputError(
                f"{table.name}, line {table.lines[is_bad.argmax()]}: {header!r} is not a loss from 0 to "
                f"{_LARGEST_LOSS}. Give minus the log-probability of a token, as a mean over the text."
            )
        tables.append(Examples([], np.zeros(len(table)), {}, losses, losses, task=task_of(settings)))
    return table, tables


def _of_classes(table: Table, headers: list[str], settings: Settings) -> tuple[Table, list[Examples]]:
    data = settings.section(DataConfig)
    given = table.columns[headers[0]].names if not settings.decides else ()
    table, labels = labelled_rows(table, table.find(data.label[0], "--label"), data, given[:MAX_CLASSES])
    predicted = [_predicted(table, header, labels, settings) for header in headers]
    classes = data.classes or _classes(labels, predicted, data.keep_case)
    label, *predictions = [_positions(column, classes, table, data) for column in (labels, *predicted)]
    return table, [
        _with_scores(Examples(classes, label, {}, prediction), table, score, settings)
        for prediction, score in zip(predictions, (settings.score, settings.baseline_score), strict=False)
    ]


def _with_scores(examples: Examples, table: Table, name: str | None, settings: Settings) -> Examples:
    if name is None:
        return examples
    classes = examples.classes
    positive = positive_index(classes, settings.positive)
    if len(classes) != 2 or positive is None:
        raise InputError(f"--score needs two classes; there are {listing(classes)}.")
    header = table.find(name, "--score")
    values = table.numbers(header, "--score takes probabilities.")
    if (is_bad := ~((values >= 0) & (values <= 1))).any():
        raise InputError(
            f"{table.name}, line {table.lines[is_bad.argmax()]}: {header!r} is not a probability from 0 to 1. "
            "For other scores, use --prediction with --threshold."
        )
    if _run_against(values, examples.label == positive):
        notices.warn("scores-run-against", column=header, positive=classes[positive], other=classes[1 - positive])
    columns = [1 - values, values] if positive else [values, 1 - values]
    return replace(examples, scores=np.column_stack(columns))


def _positions(column: Column, classes: list[str], table: Table, data: DataConfig) -> np.ndarray:
    positions = column.match(classes, data.keep_case)
    if (positions < 0).any():
        raise InputError(f"{table.name} holds {listing(column.take(positions < 0).present())}, which --classes lacks.")
    return positions


def _predicted(table: Table, header: str, labels: Column, settings: Settings) -> Column:
    if not settings.decides:
        column = _named_classes(table, header, labels, settings.keep_case)
        missing = column.lookup([MISSING]) == 0
    else:
        scores = table.numbers(header, "With --threshold or --top-share, predictions must be scores.")
        column = _thresholded(scores, header, labels, settings)
        missing = np.isnan(scores)
    _refuse_missing(table, header, missing)
    return column


def _refuse_missing(table: Table, header: str, missing: np.ndarray) -> None:
    if missing.any():
        raise InputError(
            f"{table.name}, line {table.lines[missing.argmax()]}: {header!r} is missing, as in {missing.sum():,} rows "
            "in all. Leaving them out could flatter the model, so fill or remove them yourself."
        )


def _named_classes(table: Table, header: str, labels: Column, keep_case: bool) -> Column:
    values, is_text = table.parse(header)
    has_fractions = not is_text.any() and (np.nan_to_num(values, posinf=0, neginf=0) % 1).any()
    if has_fractions and len(labels.names) == 2 and (table.columns[header].match(labels.names) < 0).any():
        raise InputError(f"Column {header!r} holds scores, not classes. Pass --threshold 0.5, or your own.")
    return read_classes(table, header, keep_case, dash_is_class=bool(DASHES & set(labels.names)))


def _thresholded(scores: np.ndarray, header: str, labels: Column, settings: Settings) -> Column:
    classes = settings.classes or list(labels.names)
    positive = Column.of([settings.positive or classes[-1]]).match(classes)[0]
    if len(classes) != 2 or positive < 0:
        raise InputError(f"--threshold needs two classes, one of them --positive; there are {listing(classes)}.")
    is_positive = labels.match(classes, settings.keep_case) == positive
    if _run_against(scores, is_positive):
        notices.warn("scores-run-against", column=header, positive=classes[positive], other=classes[1 - positive])
    is_chosen = top_rows(scores, settings.top_share) if settings.top_share else scores >= (settings.threshold or 0)
    return Column(np.where(is_chosen, positive, 1 - positive), tuple(classes))


def _run_against(scores: np.ndarray, is_positive: np.ndarray) -> bool:
    """Whether a negative row outscores a positive one more often than not."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    below = np.searchsorted(negatives, positives, "left").sum()
    above = (len(negatives) - np.searchsorted(negatives, positives, "right")).sum()
    return bool(above > below)


def _classes(labels: Column, predicted: list[Column], keep_case: bool) -> list[str]:
    """The labels' classes, and then any that are only ever predicted."""
    strangers = []
    for column in predicted:
        is_unknown = column.match(labels.names, keep_case) < 0
        if is_unknown.all():
            raise InputError(
                f"The predictions ({listing(column.names, 3)}) share no value with the labels "
                f"({listing(labels.names, 3)}). Write both with the same class names."
            )
        strangers.append(column.take(is_unknown))
        if is_unknown.any():
            notices.warn("predictions-unmatched", values=strangers[-1].present())
    with notices.ignored():  # Each column's merged spellings were reported as it was read.
        extra = tidy(concatenate(strangers), "the predictions", keep_case).present()
    return [*labels.names, *extra]
