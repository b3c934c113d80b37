"""`card` and `export`: what a stored model's header says, and the release that carries it."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from dpaudit import notices
from dpaudit.audits.effects import Effects, effects_of, has_curves
from dpaudit.files import sha256_of
from dpaudit.models.hub import find_folder, is_hub_model
from dpaudit.models.hub_exports import export_in
from dpaudit.privacy.ledger import is_poisson
from dpaudit.privacy.risk import Risk, risk_of, risk_of_pair
from dpaudit.privacy.statement import Privacy, foreign_privacy
from dpaudit.record import Record
from dpaudit.results import Result
from dpaudit.training.checkpoint import open_header, open_stored, with_format_caveat

_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
_PUBLIC = {"public-facts", "public-start"}  # The caveats that say what is taken as public.


class Odds(Record):
    """The best that anyone can do at telling whether one record or user was trained on."""

    advantage: float  # True positives minus false positives.
    best_guess: float  # The chance of being right, from even odds.
    tpr_at_fpr: dict[str, float]


class CardResult(Result):
    """The answer of `card`. Nothing in it was computed from the data without noise."""

    command: Literal["card"] = "card"
    shows_private_data: ClassVar[bool] = False
    file: str
    sha256: str
    is_release: bool
    format_version: int | None  # Null for a Hugging Face model that dpaudit did not export.
    mu: float | None  # Of the Gaussian entries. A hidden-state bound has none.
    odds: Odds | None
    public: list[str]
    not_covered: list[str]
    software: dict[str, str] = Field(default_factory=dict)  # What trained it. Version 1 files do not say.
    effects: Effects | None = None  # For a table model with knots.


class ExportResult(Result):
    """The answer of `export`. `release` is null if a gate kept it from being written."""

    command: Literal["export"] = "export"
    shows_private_data: ClassVar[bool] = False
    release: str | None


def card_of(path: str) -> CardResult:
    """The card of a checkpoint, a release or a Hugging Face model. None of the user's own code runs."""
    if not is_hub_model(path):
        return _card_of_ours(path, str(sha256_of(path)))
    folder = find_folder(path)
    folder.require_weights()
    name, identity = folder.name if folder.revision else folder.path.resolve().name, folder.identity()
    digest = identity.pop("model SHA-256")
    if export := export_in(folder):
        card = _card_of_ours(path, digest)
        identity |= {"model": name, "release SHA-256": export.release_sha256}
        return card.replace(file=name, setup=card.setup | identity)
    unknown: dict[str, Any] = {"format_version": None, "mu": None, "odds": None, "public": [], "not_covered": []}
    privacy, setup = foreign_privacy((), None), {"model": name} | identity
    return CardResult(file=name, sha256=digest, is_release=False, privacy=privacy, setup=setup, **unknown)


def _card_of_ours(path: str, sha256: str) -> CardResult:
    header = open_header(path)
    privacy = with_format_caveat(header.privacy, header.format_version)
    privacy = privacy.limited_by(notices.caveat("public-facts"), notices.caveat("floating-point"))
    if header.origin:
        notices.warn("card-of-checkpoint", file=path, version=header.format_version)
    risks = _risks(privacy)
    mu = max((risk.mu for risk in risks if risk.mu is not None), default=None)
    effects = effects_of(open_stored(path, None, trust=False).model) if has_curves(header.model) else None
    return CardResult(
        file=Path(path).name,
        sha256=sha256,
        is_release=header.recipe is None,
        format_version=header.format_version,
        mu=mu,
        odds=_odds(risks) if risks else None,
        public=[each.text for each in privacy.notices if each.code in _PUBLIC],
        not_covered=[each.text for each in privacy.notices if each.code not in _PUBLIC],
        software=header.software,
        privacy=privacy.with_known(mu=mu),
        setup={"model": Path(path).name, "architecture": header.model.arch if header.model.is_builtin else "custom"},
    ).with_known(effects=effects)


def odds_of(privacy: Privacy) -> Odds | None:
    """What this guarantee lets an attacker do. None without an ε."""
    risks = _risks(privacy)
    return _odds(risks) if risks else None


def _risks(privacy: Privacy) -> list[Risk]:
    """One for the people of each stage, since those with the largest ε need not be the worst off by every measure."""
    if privacy.epsilon is None or privacy.delta is None:
        return []
    if not privacy.ledger or not is_poisson(privacy.ledger):
        return [risk_of_pair(privacy.epsilon, privacy.delta, _FALSE_POSITIVE_RATES)]
    return [risk_of(ledger, _FALSE_POSITIVE_RATES) for ledger in privacy.cumulative_ledgers()]


def _odds(risks: list[Risk]) -> Odds:
    advantage = max(risk.advantage for risk in risks)
    worst = map(max, zip(*(risk.true_positives for risk in risks), strict=True))
    tpr_at_fpr = dict(zip(map(str, _FALSE_POSITIVE_RATES), worst, strict=True))
    return Odds(advantage=advantage, best_guess=(1 + advantage) / 2, tpr_at_fpr=tpr_at_fpr)
