"""One call of a command, from its options to its judged result and its reports.

with calling("fnr", options, config, model) as call:
    call.use_training_rows(x, y, groups, test)
    subject = call.open()
    ...
    return call.finish(result, figures)
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from dpaudit import notices
from dpaudit.api.options import OPTIONS, Checked, read_options
from dpaudit.config.commands import SaveOptions
from dpaudit.config.launcher import launched_rank
from dpaudit.config.run import DataConfig
from dpaudit.config.settings import Settings, flag_of
from dpaudit.errors import InputError
from dpaudit.files import check_outputs, heads_beside, locked, previous_of, private_beside
from dpaudit.notices import Notice

if TYPE_CHECKING:
    from torch import nn

    from dpaudit.api.judging import Release
    from dpaudit.api.rows import GivenRows
    from dpaudit.audits.figures import Figures
    from dpaudit.audits.noisy.published import NoisyReport
    from dpaudit.data.dataset import Source
    from dpaudit.engine.ranks import Ranks
    from dpaudit.evaluation.subject import Subject
    from dpaudit.gate.policy import Policy
    from dpaudit.results import Result
    from dpaudit.studies.train import Trained


class Predicts(Protocol):
    """An estimator that gives classes or amounts."""

    def predict(self, x: Any, /) -> Any: ...


class PredictsProbabilities(Protocol):
    """An estimator that gives the probability of each class."""

    def predict_proba(self, x: Any, /) -> Any: ...


File: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = "nn.Module | File | Predicts | PredictsProbabilities"
Split: TypeAlias = Sequence[Any]  # (x, y) or (x, y, groups).
AnyResult = TypeVar("AnyResult", bound="Result")

_TRAINING_ONLY = ("lr", "epsilon", "no_privacy", "out", "release", "init")
_NEED_ONLY_ANSWERS = ("disparity", "audit")  # The other commands need a model's gradients, or train it.


def write_report(result: Result, path: File) -> None:
    """Write a result in the format that the path's extension names."""
    from dpaudit.report import formats

    formats.write_report(result, os.fspath(path))


@contextmanager
def calling(
    command: str,
    options: Mapping[str, Any],
    config: File | Checked | None,
    model: Model | None = None,
    accountant: Any = None,
    trainer: Any = None,
    kind: str | None = None,
) -> Iterator[Call]:
    """Begin a call. Its options, report paths and policy are checked first, so that a slip in them costs no work."""
    from dpaudit.api.account import with_account
    from dpaudit.api.judging import policy_of
    from dpaudit.report.formats import check_formats

    # The loss and the optimizer may be Python objects, which are no values of an option.
    code: dict[str, Any] = {name: options.get(name) for name in ("loss", "optimizer") if name in OPTIONS[command]}
    code = {name: each for name, each in code.items() if each is not None and not isinstance(each, str)}
    plain = {name: value for name, value in options.items() if name not in code}
    if trainer is not None:
        code["trainer"] = trainer
    estimator = _estimator_among(plain)
    if estimator is not None:
        plain["baseline"] = type(estimator).__name__
    datasets = _datasets_among(plain)
    checked = config if isinstance(config, Checked) else read_options(command, plain | datasets, config, kind)
    settings = checked.settings.holding(code).with_estimator(estimator)
    _refuse_estimator(command, model, settings)
    if accountant is not None and model is None and not settings.init:
        raise InputError("`accountant=` describes a model's training, so it needs that model.")
    check_formats(settings.report)
    with notices.collect() as warnings, ExitStack() as locks:
        notices.repeat(checked.warnings)
        try:
            call = Call(
                command=command,
                settings=settings,
                policy=policy_of(settings if "policy" in OPTIONS[command] else Settings()),
                model=os.fspath(model) if isinstance(model, os.PathLike) else model,
                accountant=accountant,
                config_file=checked.file,
                prints_json=settings.as_json and checked is not config,  # The command line prints for itself.
                is_command_line=checked is config,
                warnings=warnings,
                locks=locks,
                ranks=checked.ranks,
            )
            call.use_datasets({name: plain[name] for name in datasets})
            locks.enter_context(with_account(call))
            call.claim(*settings.report)
            yield call
        except InputError as error:
            # A wrong guess at an encoding can be why a name was not found.
            guesses = [each.text for each in warnings if each.code == "encoding-guessed"]
            error.args = (" ".join([str(error), *dict.fromkeys(guesses)]),)
            raise


def _datasets_among(options: Mapping[str, Any]) -> dict[str, str]:
    """The options that hold a Hugging Face dataset in place of a path, each with a stand-in to be checked."""
    sources = ("data", "test_data", "public_data")
    objects = {name: options[name] for name in sources if not isinstance(options.get(name), str | os.PathLike | None)}
    if not objects:
        return {}
    from dpaudit.data.hugging_face import is_dataset

    return {name: name for name, each in objects.items() if is_dataset(each)}


def _estimator_among(options: Mapping[str, Any]) -> Any:
    """The baseline, if it is given as an object and not as a path."""
    baseline = options.get("baseline")
    if baseline is None or isinstance(baseline, str | int | os.PathLike):
        return None
    from dpaudit.models.foreign import is_estimator

    if not is_estimator(baseline):
        raise InputError(
            f"The baseline must be a path, or have `predict_proba` or `predict`; got {type(baseline).__name__}."
        )
    return baseline


def _refuse_estimator(command: str, model: Any, settings: Settings) -> None:
    """Before any rows are read for it."""
    if command in _NEED_ONLY_ANSWERS:
        return
    for given in (model, settings.baseline_model):
        if given is not None and not isinstance(given, str | os.PathLike):
            from dpaudit.models.foreign import is_estimator

            if is_estimator(given):
                raise InputError(_only_answers(command, type(given).__name__))


def _only_answers(command: str, name: str) -> str:
    return (
        f"{command} needs a PyTorch model, to look inside or to train again, and {name} gives only answers. "
        "`disparity` and `audit` take it."
    )


@dataclass
class Call:
    """What a function was given, and the steps that the functions share."""

    command: str
    settings: Settings
    policy: Policy
    model: Any  # A module, an estimator, a path or None.
    accountant: Any
    config_file: Path | None
    prints_json: bool
    is_command_line: bool
    warnings: list[Notice]
    locks: ExitStack
    ranks: Ranks | None = None
    rows: GivenRows | None = None
    outputs: list[str] = field(default_factory=list)
    releases: list[Release] = field(default_factory=list)  # To be written once the gate is known.

    def begin_noisy_report(self) -> NoisyReport | None:
        """Under --report-epsilon, refuse the options that it cannot cover, and hold its price in any account."""
        if self.settings.report_epsilon is None:
            return None
        from dpaudit.audits.noisy.published import covered_settings, noisy_report

        self.settings = covered_settings(self.settings, trains=self.command == "audit" and self.model is None)
        return self.locks.enter_context(noisy_report(self.settings, self.warnings, self.policy.judges_rows))

    def use_training_rows(
        self, x: Any, y: Any, groups: Any, test: Split | None, transformer: Any = None, holds_out: bool = True
    ) -> None:
        """Take any rows that the caller passed. Without `test`, some are held out if the command `holds_out` any."""
        self._use_rows((x, y, groups), test, transformer, are_training=True, holds_out=holds_out)

    def use_test_rows(self, x: Any, y: Any, groups: Any, train: Split | None, transformer: Any) -> None:
        """The same, where `x` and `y` are the test rows."""
        self._use_rows((x, y, groups), train, transformer, are_training=False, holds_out=False)

    def _use_rows(
        self, first: Split, other: Split | None, transformer: Any, are_training: bool, holds_out: bool
    ) -> None:
        if all(each is None for each in (*first, other, transformer)):
            return
        from dpaudit.api.rows import GivenRows
        from dpaudit.data.hugging_face import is_dataset

        if is_dataset(first[0]):
            if any(each is not None for each in (*first[1:], transformer)) or not (other is None or is_dataset(other)):
                raise InputError("x is a dataset, so name its columns with `label=` and `group=`, and pass no arrays.")
            splits = [first[0]] if other is None else [first[0], other] if are_training else [other, first[0]]
            self.use_datasets(dict(zip(("data", "test_data"), splits, strict=False)), as_x=True)
            return
        rows = GivenRows(first, other, are_training, holds_out, transformer)
        self.rows, self.settings = rows.suited_to(self.model, self.settings)

    def use_datasets(self, datasets: Mapping[str, Any], as_x: bool = False) -> None:
        """Until the call ends, each of these options names its Hugging Face dataset."""
        if not datasets:
            return
        from dpaudit.data.hugging_face import named_dataset

        if as_x and self.settings.given("data"):
            raise InputError("Pass either x or `data=`, not both.")
        names = {option: self.locks.enter_context(named_dataset(each, option)) for option, each in datasets.items()}
        self.settings = self.settings.replace(**names)

    def source(self, settings: Settings | None = None) -> Source:
        """The rows given, or else those that the options name. They are read by the call's own, or by `settings`."""
        from dpaudit.data.loading import load_source

        data = (settings or self.settings).section(DataConfig)
        return self.rows.source(data) if self.rows else load_source(data)

    def require_classes(self) -> None:
        """Refuse a task without classes, for a command that needs them."""
        from dpaudit.tasks import task_of

        task_of(self.settings).require_classes(f"dpaudit {self.command}")

    def model_path(self) -> str:
        """The model given, for a command that needs its file."""
        if not isinstance(self.model, str):
            raise InputError("This needs the path of a checkpoint or a release. Save one with `out=` or `release=`.")
        return self.model

    def open(self, retrains: bool = False, reuses_options: bool = False) -> Subject:
        """The model given, with its data. A command that `retrains` models like it has a use for --lr.

        One that `reuses_options` trains a new model by all of them.
        """
        if self.model is None:
            raise InputError("Name a model file, as in `dpaudit disparity model.pt`, or make one with `dpaudit train`.")
        source = self.source() if self.rows else None
        from dpaudit.evaluation.opening import open_subject

        if self.command not in _NEED_ONLY_ANSWERS:
            self._refuse_onnx()
        subject = open_subject(self.model, self.settings.run_config(), source, self.accountant)
        self.policy.check_units(subject.examples.task.headline)
        unused = [name for name in _TRAINING_ONLY if name in self.settings.flags and not (retrains and name == "lr")]
        if unused and not reuses_options:
            notices.warn("options-unused", flags=[flag_of(name) for name in unused])
        return subject

    def _refuse_onnx(self) -> None:
        from dpaudit.models.model_files import is_onnx

        baseline = self.settings.baseline if "baseline" in OPTIONS[self.command] else None
        for path in filter(is_onnx, _paths(self.model, baseline)):
            raise InputError(_only_answers(self.command, path))

    def train(self) -> Trained:
        """A model trained as the options say, and saved if they name a file."""
        from dpaudit.tasks import task_of

        self.claim(*self.model_files())
        self.policy.check_units(task_of(self.settings).headline)
        with self.reserving(self.settings):
            source = self.source()
            from dpaudit.studies.train import train_subject

            if not self.is_command_line and launched_rank() is not None:
                notices.warn("call-not-shared")
            config = self.settings.run_config()
            trained = train_subject(source, config, self.saving, self.model, self.accountant, self.ranks)
        self.hold_release(trained)
        return trained

    def reserving(self, settings: Settings, runs: int = 1, saves: bool = True) -> AbstractContextManager[None]:
        """Hold room in any account for so many runs by these options. Enter this before their rows are read."""
        from dpaudit.api.account import reserving

        return reserving(settings, runs, saves)

    def require_room(self, further_runs: int) -> None:
        """Refuse, before a row is read, a study that any account's cap has no room for."""
        from dpaudit.api.account import require_room

        require_room(self, further_runs)

    @property
    def saving(self) -> SaveOptions:
        """Where a new model's files go."""
        return self.settings.section(SaveOptions)

    def model_files(self) -> list[str | None]:
        """Every file that saving a new model writes."""
        saving = self.saving
        checkpoints = [saving.out] if saving.out else []
        if saving.out and saving.keeps_previous:
            checkpoints.append(previous_of(saving.out))
        heads = saving.heads_file(self.settings.run_config())
        return [*checkpoints, saving.release, heads, *map(private_beside, checkpoints)]

    def hold_release(self, trained: Trained) -> None:
        """Keep the model's release, if one is asked for, until the gate is known."""
        from dpaudit.api.judging import Release
        from dpaudit.training.checkpoint import release_of

        if self.settings.release and trained.stored:
            self.releases.append(Release(self.settings.release, release_of(trained.stored), trained.stored.privacy))

    def claim(self, *paths: str | None) -> None:
        """Check these outputs before any work, and keep other runs from them until the call ends."""
        settings, new = self.settings, [path for path in paths if path]
        inputs = [*settings.inputs_read(), *_paths(self.model, self.config_file)]
        if any(map(os.path.exists, new)):
            for model in _paths(self.model, settings.init, settings.baseline):
                inputs += _files_behind(model)
        self.outputs += new
        check_outputs(self.outputs, inputs)
        self.locks.enter_context(locked(new))

    def claim_folder(self, folder: str) -> None:
        """The same for a folder that an export replaces whole."""
        from dpaudit.models.hub_exports import check_replaceable

        target = Path(folder).resolve()
        for path in _paths(*self.outputs, *self.settings.inputs_read(), self.model):
            if Path(path).resolve().is_relative_to(target) and target != Path.cwd():
                raise InputError(f"An export replaces all of {folder}, so {path} cannot be in it. Choose another path.")
        check_replaceable(folder)
        self.locks.enter_context(locked([folder]))

    def finish(self, result: AnyResult, figures: Figures | None = None) -> AnyResult:
        """Judge the result by its `figures`, and write its releases and reports. Every function ends here.

        Without figures, a result has only the checks that it made itself.
        """
        from dpaudit.api.account import with_total
        from dpaudit.api.judging import judged, write_releases
        from dpaudit.gate.hiding import without_quotes
        from dpaudit.report.machine import render_json

        is_of_a_model = self.model is not None and self.command != "canary"  # That trains a copy, and drops it.
        result = result.replace(privacy=with_total(result.privacy, is_of_a_model))
        figures = figures and replace(figures, privacy=figures.privacy.with_known(account=result.privacy.account))
        can_hide = "min_cell" in OPTIONS[self.command]
        if self.settings.report_epsilon and result.shows_private_data and not result.report_privacy:
            notices.warn("report-not-noisy", command=result.command)
        result = judged(result, figures, self.policy, self.settings.min_cell, can_hide, self.warnings)
        result = write_releases(self.releases, result)
        if result.report_privacy:
            from dpaudit.audits.noisy.published import public_warnings

            self.warnings[:] = public_warnings(self.warnings)
        result = result.with_warnings(without_quotes(self.warnings) if result.min_cell else self.warnings)
        self.warnings.clear()  # They have no bearing on an error in writing a report.
        for path in self.settings.report:
            write_report(result, path)
        if self.prints_json:
            print(render_json(result), end="")
        return result


def _paths(*values: Any) -> list[str]:
    return [str(value) for value in values if isinstance(value, str | Path)]


def _files_behind(model: str) -> list[str]:
    """The files that belong to a stored model, and the data that it was trained on."""
    beside = [private_beside(model), heads_beside(model)]
    if os.path.isdir(model):
        from dpaudit.models.hub import RECORD, Folder

        return [*map(str, Folder(model, Path(model)).model_files()), os.path.join(model, RECORD)]
    if not os.path.isfile(model):
        return beside
    from dpaudit.training.checkpoint import data_files_of

    return [*beside, *data_files_of(model)]
