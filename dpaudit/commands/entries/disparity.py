"""`disparity`."""

from typing import TYPE_CHECKING

from dpaudit import config
from dpaudit.commands.command import GATED_ON_ACCURACY, OPENING, STATED_RECIPE, Answer, Command, options
from dpaudit.errors import InputError

if TYPE_CHECKING:
    from dpaudit.audits.disparity.result import DisparityResult
    from dpaudit.commands.request import Request


def _run(request: "Request") -> Answer:
    from dpaudit.audits.figures import Figures

    path = request.settings.predictions
    result = _of_predictions(request, path) if path else _of_model(request)
    return Answer(result, Figures(result.privacy, disparity=result))


def _of_predictions(request: "Request", path: str) -> "DisparityResult":
    from dpaudit.audits.disparity.predictions import disparity_of_predictions
    from dpaudit.audits.disparity.spec import PredictionsSpec
    from dpaudit.commands import resolve

    settings = request.settings
    if request.model is not None or request.rows:
        raise InputError("Give either a model and its rows, or --predictions, not both.")
    if settings.twin or settings.baseline:
        raise InputError("--twin and --baseline need a model. With --predictions, use --baseline-prediction COL.")
    spec = PredictionsSpec(
        path=path,
        data=resolve.data(settings),
        column=settings.prediction,
        baseline_column=settings.baseline_prediction,
        score=settings.score,
        baseline_score=settings.baseline_score,
        threshold=settings.threshold,
        positive=settings.positive,
    )
    return disparity_of_predictions(spec)


def _of_model(request: "Request") -> "DisparityResult":
    subject = request.open()
    from dpaudit.audits.disparity.of_model import check_options, full_disparity_of
    from dpaudit.audits.disparity.result import DisparityResult
    from dpaudit.commands import resolve
    from dpaudit.subject.baseline import attach_baseline

    spec = resolve.disparity(request.settings)
    check_options(subject, spec)
    attach_baseline(subject, resolve.baseline(request.settings))
    return DisparityResult(**full_disparity_of(subject, spec).fields(), **subject.common())


COMMAND = Command(
    name="disparity",
    position=20,
    question="Which classes and groups are served worse, and how much of that is due to privacy?",
    example="disparity model.pt --twin",
    argument="[MODEL]",
    options=options(
        "min_cell",
        config.BaselineOptions,
        *STATED_RECIPE,
        config.DisparityOptions,
        config.PredictionOptions,
        *OPENING,
        *GATED_ON_ACCURACY,
    ),
    common=(
        *("twin", "baseline", "data", "label", "group", "bin", "arch", "positive"),
        *("predictions", "prediction", "score", "threshold", "policy", "report", "as_json"),
    ),
    run=_run,
    result="dpaudit.audits.disparity.result:DisparityResult",
    rows="test",
    python_help="""Accuracy by class and group on the test rows `x` and `y`.

    `twin=True` also needs `train=(x, y)` or `train=(x, y, groups)`.
    """,
)
