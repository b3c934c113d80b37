"""Running a sweep: each distinct run once, with finished ones taken from the cache."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dpaudit.attacks.run import attack_rows
from dpaudit.audits import cache
from dpaudit.audits.arms import from_donor, pretrain
from dpaudit.audits.executor import execute
from dpaudit.audits.fnr_measure import measure_fnr
from dpaudit.audits.public_data import split_public
from dpaudit.audits.robustness import attacked_sample, default_radii
from dpaudit.audits.subject import Subject
from dpaudit.audits.sweep import Failure, SweepResult
from dpaudit.audits.sweep_figures import best_settings, gate_of, privacy_of, summarise
from dpaudit.audits.train import starting_point
from dpaudit.config import AttackOptions, DataOptions, Settings
from dpaudit.config.grid import RUN_OPTIONS, describe, expand
from dpaudit.data.assemble import assemble, checked_for_training, load_source
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.provenance import fingerprint
from dpaudit.errors import InputError, brief
from dpaudit.evaluation.predict import predict
from dpaudit.files import check_outputs
from dpaudit.models.factory import factory_file
from dpaudit.privacy.plan import START_CAVEAT
from dpaudit.training.building import new_model
from dpaudit.training.continuing import Start
from dpaudit.training.devices import find_device
from dpaudit.training.run import train_model
from dpaudit.training.transfer import Inheritance

_PRIVATE_ONLY = ("sigma", "epsilon", "delta", "clip", "clipping", "adapt_rate", "freeze", "freeze_at", "engine")


@dataclass(frozen=True)
class _Data:
    dataset: Dataset
    digest: str
    source: Source | None  # Kept only for --init, which encodes the rows its own way.


@dataclass(frozen=True)
class _Job:
    data: str
    settings: Settings
    audits: tuple[str, ...]
    sets_public_aside: bool
    repeat: int


def _start(data: _Data, job: _Job, notes: list[str]) -> Start:
    settings = job.settings
    if data.source and settings.init:
        return starting_point(data.source, settings, notes)
    if not job.sets_public_aside:
        return Start(data.dataset, new_model(data.dataset, settings, notes))
    private, public = split_public(data.dataset, settings)
    donor = pretrain(public, settings, settings.shift[0]) if settings.shift else None
    return Start(private, from_donor(private, donor, settings), Inheritance(caveats=[START_CAVEAT] if donor else []))


def _run(shared: dict[str, _Data], job: _Job) -> cache.Entry:
    """Train and audit one model. Per-record results come back, so that twins and policies can be added later."""
    settings, notes = job.settings, list[str]()
    start = _start(shared[job.data], job, notes)
    trained = train_model(start.dataset, settings, start.model, start.inherited)
    subject = Subject(
        "", trained.model, start.dataset, trained.privacy, settings, trained.recipe, notes + trained.warnings
    )
    tables = {"clean": subject.examples}
    weights = [p.detach().flatten() for p in trained.model.parameters() if p.requires_grad]
    facts: dict[str, Any] = {"privacy": trained.privacy.to_dict(), "weight_norm": torch.cat(weights).norm().item()}
    entry = {"label": subject.examples.label}
    if "fnr" in job.audits:
        facts["fnr"] = measure_fnr(subject, what_if=False).to_dict()
    if "attack" in job.audits:
        entry["attacked_rows"] = attacked_sample(len(start.dataset.test), settings)
        rows = start.dataset.test.take(entry["attacked_rows"])
        radii = settings.radius or default_radii(start.dataset.layout, settings.norm)[1:2]
        last = attack_rows(trained.model, rows, predict(trained.model, rows, subject.device), radii, settings)[-1]
        tables["attacked"] = last.examples
        facts["attack"] = {
            "norm": settings.norm,
            "radius": last.radius,
            "masked_gradients": last.masking,
            "broken_by": last.broken_by,
        }
    for name, table in tables.items():
        entry |= {
            f"{name}_{field}": getattr(table, field)
            for field in ("prediction", "loss")
            if getattr(table, field) is not None
        }
    facts |= {"warnings": subject.warnings, "classes": subject.examples.classes}
    return entry | {"facts": np.array(json.dumps(facts))}


def _twin_of(settings: Settings) -> Settings:
    """Nothing about privacy remains, so all points that differ only in that share one twin."""
    kept = settings.model_dump(include=set(settings.model_fields_set) - set(_PRIVATE_ONLY), by_alias=True)
    changes = {"no_privacy": True, "lr": settings.twin_lr, "seed": settings.audit_seed, "hidden_state": False}
    return Settings.model_validate(kept | changes)


def _key(job: _Job, data: _Data, digest_file: Callable[[str | None], str | None]) -> str:
    settings = job.settings
    unused = {
        "data",
        "test_data",
        "metadata",
        "twin_lr",
        *(() if "attack" in job.audits else AttackOptions.model_fields),
    }
    options = settings.model_dump(include={*RUN_OPTIONS, "seed"} - unused, mode="json")
    files = (settings.init, settings.backbone, settings.public_data, factory_file(settings.arch))
    parts = (options, job.audits, job.sets_public_aside, job.repeat, [digest_file(path) for path in files])
    return cache.cache_key("sweep", data.digest, *parts)


def _load_data(points: list[Settings], source: Source | None) -> tuple[dict[str, _Data], list[str]]:
    """Each distinct data set once, and which of them each point uses."""
    shared: dict[str, _Data] = {}
    names = [settings.model_dump_json(include=set(DataOptions.model_fields)) for settings in points]
    for name, settings in zip(names, points, strict=True):
        if name not in shared:
            read = source or load_source(settings)
            dataset = checked_for_training(assemble(read, settings))
            rows = (dataset.train, dataset.test)
            columns = [
                (column.names, cache.digest_of(column.codes))
                for each in rows
                for column in (*each.groups.values(), each.users)
                if column
            ]
            digest = cache.cache_key(fingerprint(dataset), dataset.layout.to_dict(), columns)
            shared[name] = _Data(dataset, digest, read if any(each.init for each in points) else None)
    return shared, names


def run_sweep(settings: Settings, policy: dict[str, float], source: Source | None = None) -> SweepResult:
    seeds = settings.seeds or 3
    labels, points = zip(*expand(settings, seeds), strict=True)
    find_device(settings.device)
    check_outputs(settings.report, [path for point in points for path in point.inputs_read()])
    shared, data_names = _load_data(list(points), source)
    aside = any(point.shift for point in points)
    if any(len(point.shift) > 1 for point in points):
        raise InputError("A sweep's run takes one shift. List several under `grid`.")
    audits = tuple(sorted({*settings.audits} & {"fnr", "attack"}))
    jobs: dict[str, _Job] = {}
    digest_file = functools.cache(cache.file_digest)

    def planned(job: _Job) -> str:
        key = _key(job, shared[job.data], digest_file)
        jobs[key] = job
        return key

    run_keys, twin_keys = [], []
    for point, data in zip(points, data_names, strict=True):
        run_keys.append([planned(_Job(data, point.for_repeat(i), audits, aside, i)) for i in range(seeds)])
        wants_twin = "twin" in settings.audits and not point.no_privacy and not point.personal_heads
        twin_keys.append(planned(_Job(data, _twin_of(point), (), aside, 0)) if wants_twin else None)
    done = {key: entry for key in jobs if (entry := cache.load(key)) is not None}
    warnings: list[str] = []
    todo, errors = [key for key in jobs if key not in done], {}
    for index, outcome in execute(_run, shared, [jobs[key] for key in todo], settings, "Sweeping"):
        if isinstance(outcome, Exception):
            errors[todo[index]] = (
                str(outcome) if isinstance(outcome, InputError) else f"{type(outcome).__name__}: {brief(outcome)}"
            )
        else:
            cache.store(todo[index], outcome, warnings)
            done[todo[index]] = outcome
    results, failures, privacies = [], [], []
    for label, data, keys, twin in zip(labels, data_names, run_keys, twin_keys, strict=True):
        names = {key: f"seed {index}" for index, key in enumerate(keys)} | {twin or "": "twin"}
        failures += [
            Failure(settings=label, run=name, error=errors[key]) for key, name in names.items() if key in errors
        ]
        if entries := [done[key] for key in keys if key in done]:
            test = shared[data].dataset.test
            point, privacy, notes = summarise(label, entries, done.get(twin or ""), test, seeds, policy, settings)
            results.append(point)
            privacies.append(privacy)
            warnings += [*shared[data].dataset.warnings, *notes]
    if not results:
        raise InputError(f"Every run failed. The first, at {describe(failures[0].settings)}: {failures[0].error}")
    warnings += [f"{len(errors)} run(s) failed, and are listed under failures."] if errors else []
    return SweepResult(
        seeds=seeds,
        computed=len(todo) - len(errors),
        reused=len(jobs) - len(todo),
        results=results,
        best=best_settings(results),
        failures=failures,
        checks=gate_of(results, bool(failures)),
        privacy=privacy_of(privacies),
        warnings=list(dict.fromkeys(warnings)),
        setup={"data": settings.data, "audits": ", ".join(settings.audits)},
    )
