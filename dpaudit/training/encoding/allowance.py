"""What learning the numbers' encoding may spend. It follows from ε, δ, and the numbers of units and columns."""

from dataclasses import dataclass

from dpaudit.privacy.looks import Allowance, Look

_LEAST_SHARE, _MOST_SHARE = 0.1, 0.25  # Of μ². Small tables need more.
_ONE_SCALE_SHARE = 0.03  # For images, whose values all share one scale.
_ROWS_PER_DEVIATION = 100  # What all the looks together aim for.
_SHARE_ALONE = 0.03  # For the centring of a table that has only categories.
NARROWINGS, FINER_LOOKS = 7, 2
_EXACT = Look()


@dataclass(frozen=True)
class Looks:
    """Each look at the rows, with one histogram for each column. By default they are exact."""

    first: Look = _EXACT
    narrowing: Look = _EXACT
    finer: Look = _EXACT
    centring: Look = _EXACT


@dataclass(frozen=True)
class Needs:
    """The histograms in each look. One unit adds at most 1 to one bin of each."""

    numbers: int
    centred: int = 0


def allow(needs: Needs, units: int, allowance: Allowance) -> Looks:
    """The looks, which are entered in the allowance's ledger."""
    if not needs.numbers:
        return Looks(centring=allowance.look("centring", _SHARE_ALONE, needs.centred))
    least = _ONE_SCALE_SHARE if needs == Needs(numbers=1) else _LEAST_SHARE
    share = allowance.share_for(units / _ROWS_PER_DEVIATION, needs.numbers, least, _MOST_SHARE)
    return Looks(
        first=allowance.look("ranges", 0.27 * share, needs.numbers),
        narrowing=allowance.look("narrow ranges", 0.18 * share, needs.numbers, NARROWINGS),
        finer=allowance.look("knots" if needs.centred else "scales", 0.38 * share, needs.numbers, FINER_LOOKS),
        centring=allowance.look("centring", 0.17 * share, needs.centred) if needs.centred else _EXACT,
    )
