"""Reading a model's card from its header."""

from pathlib import Path

from dpaudit import notices
from dpaudit.audits.card.result import CardResult, Odds
from dpaudit.files import sha256_of
from dpaudit.privacy.ledger import is_poisson
from dpaudit.privacy.risk import Risk, risk_of, risk_of_pair
from dpaudit.privacy.statement import Privacy
from dpaudit.training.checkpoint import open_header, with_format_caveat

_RATES = (0.001, 0.01, 0.1)
_PUBLIC = {"public-facts", "public-start"}


def card_of(path: str) -> CardResult:
    """The card of a checkpoint or release. None of the model's code runs."""
    header = open_header(path)
    privacy = with_format_caveat(header.privacy, header.format_version)
    privacy = privacy.limited_by(notices.caveat("public-facts"), notices.caveat("floating-point"))
    if header.origin:
        notices.warn("card-of-checkpoint", file=path, version=header.format_version)
    risks = _risks(privacy)
    mus = [risk.mu for risk in risks if risk.mu is not None]
    return CardResult(
        file=Path(path).name,
        sha256=str(sha256_of(path)),
        is_release=header.recipe is None,
        format_version=header.format_version,
        mu=max(mus, default=None),
        odds=_odds(risks) if risks else None,
        public=[each.text for each in privacy.notices if each.code in _PUBLIC],
        not_covered=[each.text for each in privacy.notices if each.code not in _PUBLIC],
        software=header.software,
        privacy=privacy.with_known(mu=max(mus, default=None)),
        setup={"model": Path(path).name, "architecture": header.model.arch if header.model.is_builtin else "custom"},
    )


def _risks(privacy: Privacy) -> list[Risk]:
    """One for the people of each stage, since those who bear the most ε need not be the worst off by every measure."""
    if privacy.epsilon is None or privacy.delta is None:
        return []
    if not privacy.ledger or not is_poisson(privacy.ledger):
        return [risk_of_pair(privacy.epsilon, privacy.delta, _RATES)]
    return [risk_of(ledger, _RATES) for ledger in privacy.borne_ledgers()]


def _odds(risks: list[Risk]) -> Odds:
    advantage = max(risk.advantage for risk in risks)
    rates = {str(rate): max(risk.true_positives[index] for risk in risks) for index, rate in enumerate(_RATES)}
    return Odds(advantage=advantage, best_guess=(1 + advantage) / 2, tpr_at_fpr=rates)
