"""An ONNX file or an estimator as a `Predictor`: its data set, and its answers in the data's own classes."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dpaudit import notices
from dpaudit.config.run import DataConfig, ModelConfig
from dpaudit.data.dataset import Dataset, Feature, Layout, Rows, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.loading import assemble, raw_rows
from dpaudit.data.names import Column, sort_names
from dpaudit.data.table import Table
from dpaudit.errors import InputError, listing
from dpaudit.models.foreign import Answer, EstimatorModel, ForeignModel, is_estimator
from dpaudit.models.model_files import is_onnx
from dpaudit.privacy.statement import Privacy
from dpaudit.tasks import task_of
from dpaudit.tasks.base import Labels, Scored
from dpaudit.training.header import Header, read_header

_LEAST_PROBABILITY = float(np.finfo(float).eps)  # A tree can give exactly zero, whose loss would be infinite.
_PROBED_ROWS = 8


def is_foreign(model: Any) -> bool:
    """Whether this is an estimator, or the path of an ONNX file."""
    return is_onnx(model) if isinstance(model, str) else is_estimator(model)


def exported_header(model: Any) -> Header | None:
    """The header of a foreign model, if it is an ONNX file that dpaudit exported."""
    if not isinstance(model, str):
        return None
    from dpaudit.models.onnx_model import property_of, read_onnx  # They load onnxruntime.

    text = property_of(read_onnx(model), "dpaudit")
    return None if text is None else read_header(text, model)


class Opened(NamedTuple):
    """`layout` and the SHA-256 of the `release` are known only of dpaudit's own exports."""

    model: ForeignModel
    privacy: Privacy
    layout: Layout | None = None
    release: str | None = None


def open_foreign(model: Any, choice: ModelConfig) -> Opened:
    """The estimator or the ONNX file, with what is known of it."""
    unknown = Privacy.unknown("the model was made elsewhere, and has no record of private training")
    if not isinstance(model, str):
        return Opened(EstimatorModel(model, choice), unknown)
    from dpaudit.models.onnx_model import OnnxModel, property_of, read_onnx  # They load onnxruntime.

    graph = read_onnx(model)
    if (text := property_of(graph, "dpaudit")) is None:
        return Opened(OnnxModel(model, graph, choice, None), unknown)
    header = read_header(text, model)
    layout = header.model.layout
    return Opened(OnnxModel(model, graph, choice, layout), header.privacy, layout, property_of(graph, "release_sha256"))


@dataclass(frozen=True)
class Foreign:
    """A foreign model as a `Predictor`. `stated_classes` are those of --classes, in the model's order."""

    model: ForeignModel
    layout: Layout
    stated_classes: list[str]
    is_export: bool = False  # dpaudit wrote it, so the layout is that of its release.

    @property
    def arch(self) -> str:
        return self.model.arch

    def scored(self, rows: Rows) -> Scored:
        layout, task = self.layout, task_of(self.layout)
        answers = self.model.answers(rows, layout)
        if not task.has_probabilities:
            return task.scored(self._amounts(answers[0])[:, None], rows.y, layout)
        class_lists = list((layout.labels or {}).values()) or [layout.classes]
        predictions, probabilities = zip(*map(self._aligned, answers, class_lists), strict=True)
        decided = None
        if predictions[0] is not None:
            decided = np.column_stack(predictions) if layout.labels else predictions[0]
        if probabilities[0] is None:
            assert decided is not None
            return Scored(decided, None, None)
        logs = [np.log(np.maximum(each, _LEAST_PROBABILITY)) for each in probabilities]
        logits = np.column_stack([each[:, 1] - each[:, 0] for each in logs]) if layout.labels else logs[0]
        scored = task.scored(logits, rows.y, layout)
        # A model that has a threshold of its own is compared with a baseline at the same one.
        return scored if decided is None or layout.decision else scored._replace(prediction=decided)

    def own_classes(self, rows: Rows) -> list[str]:
        """The classes as the model itself names or numbers them, if it does."""
        return _own_classes(self.model.answers(rows.take(np.arange(min(_PROBED_ROWS, len(rows)))), self.layout)[0])

    def _amounts(self, answer: Answer) -> np.ndarray:
        assert answer.predicted is not None
        try:
            amounts = answer.predicted.astype(float)
        except (ValueError, TypeError):
            raise InputError(f"{self.model.name} predicts text, and --task regression needs amounts.") from None
        self._require_finite(amounts)
        return amounts

    def _require_finite(self, values: np.ndarray) -> None:
        if not (is_finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
            raise InputError(
                f"{self.model.name} returns NaN or infinity for {(~is_finite).sum():,} test row(s). "
                "Check that it can take blanks."
            )

    def _aligned(self, answer: Answer, classes: list[str]) -> tuple[np.ndarray | None, np.ndarray | None]:
        """One label's predictions as positions in `classes`, and its probabilities in their order."""
        own = _own_classes(answer)
        positions = self._positions(own, classes, is_named=bool(answer.classes)) if own else None
        prediction = None if answer.predicted is None else self._predicted(answer, positions, classes)
        if answer.probabilities is None:
            return prediction, None
        assert positions is not None
        if answer.probabilities.shape[1] != len(positions):
            raise InputError(f"{self.model.name} scores {answer.probabilities.shape[1]} classes, but names {len(own)}.")
        self._require_finite(answer.probabilities)
        probabilities = np.zeros((len(answer.probabilities), len(classes)))
        probabilities[:, positions] = answer.probabilities
        return prediction, probabilities

    def _predicted(self, answer: Answer, positions: np.ndarray | None, classes: list[str]) -> np.ndarray:
        predicted = Column.of(answer.predicted)
        as_own, by_name = predicted.match(_own_classes(answer)), predicted.match(classes)
        readings = [positions[as_own]] if positions is not None and (as_own >= 0).all() else []
        if (by_name >= 0).all():
            readings.append(by_name)
        if readings and positions is not None and answer.probabilities is not None and not answer.classes:
            # A number can be a class's name or its position. The probabilities show which.
            likeliest = positions[answer.probabilities.argmax(1)]
            return max(readings, key=lambda each: (each == likeliest).sum())
        if readings:
            return readings[0]
        numbers = _numbers(len(classes))
        if ((found := predicted.match(numbers)) >= 0).all():
            return self._positions(numbers, classes, is_named=False)[found]
        raise InputError(
            f"{self.model.name} predicts {listing(predicted.names, 4)}, but the classes are {listing(classes, 4)}. "
            "If those are scores, pass --outputs; if they are amounts, --task regression; and else list all --classes."
        )

    def _positions(self, own: list[str], classes: list[str], is_named: bool) -> np.ndarray:
        """Where each of the model's classes is among the data's. Numbers may stand for names, and nothing else may."""
        name, is_numbered = self.model.name, _are_numbered(own)
        positions = _as_column(own).match(classes)
        is_stated = is_numbered and len(self.stated_classes) == len(own) == len(classes)
        if (positions >= 0).all() and len(set(positions)) == len(own) and (is_named or not is_stated):
            if len(own) < len(classes) and not is_named:
                raise InputError(f"{name} scores {len(own)} classes, but there are {len(classes)}: {listing(classes)}.")
            if len(own) < len(classes):
                notices.warn("classes-unknown", model=name, classes=np.delete(classes, positions).tolist())
            return positions
        if not is_numbered or len(own) != len(classes):
            raise InputError(
                f"{name} has the classes {listing(own, 6)}, but the labels are {listing(classes, 6)}. "
                "Write the labels as the model does. If it numbers them, list them all in its order with --classes."
            )
        order = self.stated_classes if is_stated else _usual_order(classes)
        if not is_stated:
            notices.warn("classes-numbered", model=name, classes=order)
        positions = _as_column(order).match(classes)
        if (positions < 0).any():
            raise InputError(f"--classes lists {listing(order, 6)}, but the labels are {listing(classes, 6)}.")
        return positions[_as_column(own).match(_numbers(len(own)))]


def _own_classes(answer: Answer) -> list[str]:
    """A model that scores classes without naming them numbers them."""
    return answer.classes or _numbers(0 if answer.probabilities is None else answer.probabilities.shape[1])


def _numbers(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _as_column(names: list[str]) -> Column:
    return Column(np.arange(len(names)), tuple(names))


def _are_numbered(classes: list[str]) -> bool:
    return set(_as_column(classes).match(_numbers(len(classes)))) == set(range(len(classes)))


def _usual_order(classes: list[str]) -> list[str]:
    """That in which scikit-learn's LabelEncoder numbers them."""
    are_numbers = all(name.lstrip("+-").replace(".", "").isdigit() for name in classes)
    return sort_names(set(classes)) if are_numbers else sorted(classes)


def dataset_for(model: ForeignModel, source: Source, data: DataConfig) -> Dataset:
    """The data of a foreign model under audit, with every class that the model or the labels have."""
    if data.text:
        raise InputError("--text is for models that dpaudit trains. Your own gets that column as it is.")
    layout = _table_layout(model, source, data) if kind_of(source).has_columns else None
    dataset = assemble(source, data, layout, split=False, foreign=True)
    layout = dataset.layout
    if not task_of(layout).has_classes or data.classes:
        return dataset
    with notices.ignored():
        (answer,) = model.answers(dataset.test.take(np.arange(min(_PROBED_ROWS, len(dataset.test)))), layout)
    own = _own_classes(answer)
    positions = _as_column(layout.classes).match(own)
    if (positions < 0).any() or len(own) == len(layout.classes):
        return dataset
    classes = sort_names({*layout.classes, *np.delete(own, positions).tolist()})
    moved = np.array([classes.index(name) for name in layout.classes])
    train, test = (rows.relabelled(moved[rows.y]) for rows in (dataset.train, dataset.test))
    return replace(dataset, layout=layout.replace(classes=classes), train=train, test=test)


def _table_layout(model: ForeignModel, source: Source, data: DataConfig) -> Layout:
    """The model never sees this encoding. It only tells equal rows, for the check on training rows."""
    test = source.test or source.main
    headers = [str(header).strip() for header in model.columns(raw_rows(test, source, data)).values()]
    if not headers:
        raise InputError(f"{test.table.name} has no column besides the label. Check --drop and the header.")
    tables = [source.main.table, test.table]
    features = [_feature(header, tables) for header in headers]
    task = task_of(data)
    labels = Labels(source, source.main if len(source.main) else test, test, data, None)
    layout = Layout(kind=source.kind, shape=(len(features),), classes=[], label=data.first_label, features=features)
    return layout.replace(**task.fit(labels)[0]).with_known(task=None if task.has_classes else task.name)


def _feature(header: str, tables: list[Table]) -> Feature:
    found = [(table, table.find(header, "the model")) for table in tables]
    parsed = [table.parse(name) for table, name in found]
    if not any(is_text.any() or np.isinf(values).any() for values, is_text in parsed):
        return Feature(name=header)
    return Feature(
        name=header, categories=sorted({cell for table, name in found for cell in table.columns[name].names})
    )
