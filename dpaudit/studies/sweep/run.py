"""Running a sweep: each distinct run once, with finished ones taken from the cache."""

from dataclasses import dataclass, field, replace

from dpaudit import notices
from dpaudit.data.assemble import load_source, training_dataset
from dpaudit.data.dataset import Dataset
from dpaudit.data.kinds import kind_of
from dpaudit.data.provenance import fingerprint
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError, brief
from dpaudit.runs import cache
from dpaudit.runs.executor import execute
from dpaudit.studies.sweep.figures import best_settings, gate_of, privacy_of, summarise
from dpaudit.studies.sweep.finished import Finished
from dpaudit.studies.sweep.jobs import Data, Job, Keys, run_job
from dpaudit.studies.sweep.result import Failure, SweepResult, describe
from dpaudit.studies.sweep.spec import PointSpec, SweepSpec
from dpaudit.training.devices import find_device

_TWIN = "twin"


@dataclass
class _Work:
    """A sweep's jobs by cache key, and what became of them."""

    jobs: dict[str, Job] = field(default_factory=dict)
    finished: dict[str, Finished] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    reused: int = 0


def run_sweep(spec: SweepSpec) -> SweepResult:
    """Every point's means across seeds. A run that fails is listed, and stops no other."""
    find_device(spec.points[0].training.compute.device)
    if any(len(point.public.shifts) > 1 for point in spec.points):
        raise InputError("A sweep's run takes one shift. List several under `grid`.")
    shared, positions = _load_data(spec.points)
    work, keys = _Work(), Keys(shared)
    plans = [_plan(point, data, spec, keys, work) for point, data in zip(spec.points, positions, strict=True)]
    _do(work, shared, spec)
    points, failures, privacies = [], [], []
    for point, data, plan in zip(spec.points, positions, plans, strict=True):
        failed = {name: work.errors[key] for name, key in plan.items() if key in work.errors}
        failures += [Failure(settings=point.label, run=name, error=error) for name, error in failed.items()]
        runs = {name: work.finished[key] for name, key in plan.items() if key in work.finished}
        twin = runs.pop(_TWIN, None)
        if seeds := list(runs.values()):
            points.append(summarise(point.label, seeds, twin, shared[data].dataset.test, spec))
            privacies.append(seeds[0].facts.privacy)
    if not points:
        raise InputError(f"Every run failed. The first, at {describe(failures[0].settings)}: {failures[0].error}")
    if work.errors:
        notices.warn("runs-failed", runs=len(work.errors))
    return SweepResult(
        seeds=spec.seeds,
        computed=len(work.finished) - work.reused,
        reused=work.reused,
        results=points,
        best=best_settings(points),
        failures=failures,
        checks=gate_of(points, bool(failures)),
        privacy=privacy_of(privacies),
        setup={"data": spec.data_name, "audits": ", ".join(spec.audits)},
    )


def _load_data(points: list[PointSpec]) -> tuple[list[Data], list[int]]:
    """Each distinct data set once, and the position of each point's."""
    keeps_sources = any(point.training.model.init for point in points)
    distinct: dict[str, DataSpec] = {point.data.model_dump_json(): point.data for point in points}
    shared = []
    for data in distinct.values():
        source = load_source(data)
        dataset = training_dataset(source, data)
        shared.append(Data(dataset, _digest(dataset), source if keeps_sources or kind_of(source).has_columns else None))
    position = {name: index for index, name in enumerate(distinct)}
    return shared, [position[point.data.model_dump_json()] for point in points]


def _digest(dataset: Dataset) -> str:
    columns = [column for rows in (dataset.train, dataset.test) for column in (*rows.groups.values(), rows.users)]
    contents = [(column.names, cache.digest_of(column.codes)) for column in columns if column]
    return cache.cache_key(fingerprint(dataset), dataset.layout.to_dict(), contents)


def _plan(point: PointSpec, data: int, spec: SweepSpec, keys: Keys, work: _Work) -> dict[str, str]:
    """Add a point's jobs to the work, and return their keys by the run's name."""
    # If any point needs public rows, all give them up, so that they train on the same private ones.
    first = Job(point, data, sets_public_aside=any(each.public.shifts for each in spec.points))
    audits = tuple(sorted({"fnr", "attack", "membership"}.intersection(spec.audits)))
    jobs = {f"seed {repeat}": replace(first, audits=audits, repeat=repeat) for repeat in range(spec.seeds)}
    if "twin" in spec.audits and point.training.is_private:
        jobs[_TWIN] = replace(first, is_twin=True)
    plan = {}
    for name, job in jobs.items():
        try:
            plan[name] = keys.of(job)
            work.jobs[plan[name]] = job
        except InputError as error:  # A twin's key needs its model, which may not suit the data.
            plan[name] = f"{name} at {describe(point.label)}"
            work.errors[plan[name]] = str(error)
    return plan


def _do(work: _Work, shared: list[Data], spec: SweepSpec) -> None:
    for key in work.jobs:
        if entry := cache.load(key):
            work.finished[key] = Finished.from_entry(entry)
    work.reused = len(work.finished)
    missing = [key for key in work.jobs if key not in work.finished]
    for index, outcome in execute(run_job, shared, [work.jobs[key] for key in missing], spec.executor, "Sweeping"):
        key, error = missing[index], outcome.error
        if error is None:
            cache.store(key, outcome.value.to_entry())
            work.finished[key] = outcome.value
        elif isinstance(error, InputError):
            work.errors[key] = str(error)
        else:
            work.errors[key] = f"{type(error).__name__}: {brief(error)}"
