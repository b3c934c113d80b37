"""`predict`."""

from typing import TYPE_CHECKING, Any

from dpaudit import config
from dpaudit.commands.command import Answer, Command, options

if TYPE_CHECKING:
    from dpaudit.commands.request import Request


def _run(request: "Request") -> Answer:
    from dpaudit.audits.predict.measure import predict_rows
    from dpaudit.commands import resolve

    settings = request.settings
    return Answer(predict_rows(request.model_path(), resolve.opening(settings), settings.out, request.records))


def _printed(result: Any) -> str | None:
    from dpaudit.audits.predict.result import as_csv

    return (
        None
        if result.file
        else as_csv(result.classes, result.table or result.rows, result.predictions, result.probabilities)
    )


COMMAND = Command(
    name="predict",
    position=62,
    question="Score new rows, as CSV on stdout or in --out.",
    example="predict model.safetensors --data new.csv --out scores.csv",
    argument="MODEL",
    options=options(
        *("data", "out", "columns", "separator", "decimal", "encoding", "sheet", "keep_case", "user", "heads"),
        *("channels", "bounds", "pad", "pad_with", "arch", "backbone", "trust"),
        config.RunOptions,
    ),
    common=("data", "out", "arch", "as_json"),
    run=_run,
    printed=_printed,
    result="dpaudit.audits.predict.result:PredictResult",
    rows="unlabelled",
    python_help="Score `x`, a DataFrame or an array, with the checkpoint or release at the path `model`.",
)
