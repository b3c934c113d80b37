"""What `verify` is asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerifySpec:
    """Each field is the option of the same name. A stated figure overrules the script's own."""

    args: list[str]
    sigma: float | None
    sample_rate: float | None
    steps: int | None
    epochs: float | None
    delta: float | None
    clip: float | None
    records: int | None
    time_limit: float
