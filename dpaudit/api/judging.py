"""Judging a result by a policy, and writing a release only once its gate has passed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from dpaudit import notices
from dpaudit.audits.figures import Figures
from dpaudit.config.commands import GateOptions
from dpaudit.files import write_atomically
from dpaudit.gate.doubts import doubted
from dpaudit.gate.hiding import hide_small_cells
from dpaudit.gate.policy import TOTAL, Policy
from dpaudit.gate.policy_file import read_policy
from dpaudit.notices import Notice
from dpaudit.notices.english import EXACT_CAVEATS
from dpaudit.privacy.statement import Privacy
from dpaudit.results import Result

AnyResult = TypeVar("AnyResult", bound=Result)


def policy_of(options: GateOptions) -> Policy:
    """The rules in --policy, and over them the shorthand options."""
    written = read_policy(options.policy) if options.policy else Policy()
    limits = dict(written.limits)
    for rule in ("max_epsilon", "min_accuracy", "min_robust_accuracy"):
        if getattr(options, rule) is not None:
            limits[rule] = getattr(options, rule)
    return replace(written, limits=limits, max_gap=options.max_gap, point_estimates=options.point_estimates)


def judged(
    result: AnyResult,
    figures: Figures | None,
    policy: Policy,
    min_cell: int | None,
    can_hide: bool,
    warnings: list[Notice],
) -> AnyResult:
    """The result with the policy's checks, and without its small slices if its command `can_hide` those.

    Some `warnings` cast doubt on a pass.
    """
    if figures is not None:
        result = result.replace(checks=policy.judge(figures) + result.checks)
    if min_cell and can_hide:
        assert figures is not None
        result = cast(AnyResult, hide_small_cells(result, figures, policy, min_cell))
    elif min_cell and result.shows_private_data:
        notices.warn("cells-not-hidden", command=result.command)
    if TOTAL in policy.limits:
        result = result.replace(checks=[*result.checks, policy.judge_total(result.privacy)])
    if result.checks:
        result = result.replace(checks=doubted(result.checks, warnings))
    return result.replace(from_private_data=True) if result.shows_private_data and not result.report_privacy else result


@dataclass(frozen=True)
class Release:
    """A release that is ready to be written."""

    path: str
    content: bytes | Mapping[str, bytes]  # A file, or those of a folder.
    privacy: Privacy


def write_releases(releases: Sequence[Release], result: AnyResult) -> AnyResult:
    """Write them if the gate passed or there is none. Otherwise return the result without their names."""
    for release in releases:
        if result.gate in (None, "pass"):
            _write(release)
            _warn_if_unfit(release)
        else:
            notices.warn("release-withheld", file=release.path)
            result = _without_release(result)
    return result


def _write(release: Release) -> None:
    if isinstance(release.content, bytes):
        write_atomically(release.path, release.content)
    else:
        from dpaudit.models.hub_exports import write_folder

        write_folder(release.path, release.content)


def _without_release(result: AnyResult) -> AnyResult:
    if training := getattr(result, "train", None):  # An audit's.
        return result.replace(train=training.replace(release=None))
    return result.replace(release=None) if hasattr(result, "release") else result


def _warn_if_unfit(release: Release) -> None:
    codes = [each.code for each in release.privacy.notices]
    if release.privacy.epsilon is None:
        notices.warn("release-not-private", file=release.path)
    if "seeded" in codes:
        notices.warn("release-seeded", file=release.path)
    if exact := [code for code in codes if code in EXACT_CAVEATS]:
        notices.warn("release-outside-epsilon", file=release.path, codes=exact)
