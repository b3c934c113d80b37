"""How the first weights set the KL privacy loss of unclipped noisy descent."""

from dataclasses import dataclass

from dpaudit.budgets.result import BudgetResult, Series
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError
from dpaudit.privacy.initial_kl import SCHEMES, Langevin, gradient_scale, kl_bound
from dpaudit.privacy.statement import Privacy

_NEIGHBOURS = "replace one record"
_ASSUMPTIONS = [
    "Unclipped full-batch Langevin descent, adding N(0, 2 × lr × σ²) to each weight at each step.",
    "The bound is for a fully connected ReLU network linearised at its start, with ‖x‖² at most the inputs.",
]

_MOST_STEPS = 100_000


@dataclass(frozen=True)
class Spec:
    """Each field is the option of the same name. If `data` is named, the loss is also estimated on it."""

    inputs: int
    output_count: int
    records: int | None
    width: int | None
    depth: int
    langevin_noise: float
    lr: float | None
    steps: int | None
    seed: int | None
    device: str
    data: DataSpec


def budget(spec: Spec) -> BudgetResult:
    """The bound under each way of drawing the weights, against depth and against width."""
    run = Langevin(spec.width or 64, spec.depth, spec.lr or 0.01, spec.steps or 100, spec.langevin_noise)
    inputs, outputs, records = spec.inputs, spec.output_count, spec.records or 1000
    estimated = []
    if spec.data.names_data:
        if run.steps > _MOST_STEPS:
            raise InputError(f"With --data, every step is really taken, so --steps is limited to {_MOST_STEPS:,}.")
        from dpaudit.budgets.initial_kl_estimate import estimate_kl, prepared_rows  # Only this needs torch.

        rows, layout = prepared_rows(spec.data, records)
        inputs, outputs, records = layout.shape[0], len(layout.classes), len(rows)
        values = {name: [kl] for name, kl in estimate_kl(rows, layout, run, spec.seed or 0, spec.device).items()}
        title = "The estimate on the real network, for the worst record removed (no bound)"
        estimated.append(Series(title=title, variable="depth", unit="KL", points=[run.depth], values=values))

    def bound(scheme: str, width: int, depth: int) -> float:
        return kl_bound(gradient_scale(scheme, inputs, width, outputs, depth), run.time, records, run.sigma)

    depths, widths = sorted({2, 3, 4, 6, 8, 12, run.depth}), sorted({16, 64, 256, 1024, run.width})
    by_depth = {scheme: [bound(scheme, run.width, depth) for depth in depths] for scheme in SCHEMES}
    by_width = {scheme: [bound(scheme, width, run.depth) for width in widths] for scheme in SCHEMES}
    privacy = Privacy.unknown("these figures bound KL divergence, which is weaker than any ε")
    return BudgetResult(
        kind="init",
        privacy=privacy.replace(neighbours=_NEIGHBOURS),
        neighbours=_NEIGHBOURS,
        assumptions=_ASSUMPTIONS,
        summary=f"{inputs} inputs, {outputs} outputs, {records:,} records, "
        f"width {run.width}, depth {run.depth}, time {run.time:g}, σ {run.sigma:g}.",
        series=[
            Series(title="The KL bound against depth", variable="depth", unit="KL", points=depths, values=by_depth),
            Series(title="The KL bound against width", variable="width", unit="KL", points=widths, values=by_width),
            *estimated,
        ],
    )
