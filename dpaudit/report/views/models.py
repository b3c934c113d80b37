"""The views of the commands that make, use and share a model."""

from dpaudit.audits.card import CardResult, ExportResult, Odds
from dpaudit.audits.predict.unusual import PredictResult, UnusualCells
from dpaudit.files import private_beside
from dpaudit.privacy.ledger import Entries
from dpaudit.report.blocks import Block, Bullets, Heading, Table, Text, decimals, number, percent
from dpaudit.report.views.common import MEAN_OF_TEXTS, overall_text, privacy_blocks
from dpaudit.report.views.effects import effects_blocks
from dpaudit.stats import rounded_up
from dpaudit.studies.findings import overall_gain
from dpaudit.studies.scaffold import ScaffoldResult
from dpaudit.studies.train import Training
from dpaudit.tasks.metric import AMOUNT, FRACTION


def train_blocks(result: Training) -> list[Block]:
    """The accuracy, the recipe and the files written."""
    overall = result.overall
    found: list[Block] = [Heading("Training"), Text(overall_text(overall), "strong")]
    if overall.auc is not None:
        figures = (decimals(value, 3) for value in (overall.auc, overall.loss, overall.calibration_error))
        found.append(Text("AUC is {}, log loss {}, and calibration error {}.".format(*figures)))
    if result.threshold is not None:
        found.append(Text(f"The model predicts the positive class from a probability of {result.threshold:.3g}."))
    if labels := result.by_label:
        rows = [[each.label, percent(each.overall.accuracy), decimals(each.overall.auc, 3)] for each in labels]
        found.append(Table(["Label", "Accuracy", "AUC"], rows, whole=True))
    if overall.r2 is not None:
        r2, mae, bias = FRACTION.bare(overall.r2), AMOUNT.bare(overall.mae), AMOUNT.bare(overall.bias)
        found.append(Text(f"R² is {r2}, MAE {mae}, and bias (predicted less observed) {bias}."))
    if overall.perplexity is not None:
        found.append(Text(f"Perplexity is {AMOUNT.bare(overall.perplexity)}. {MEAN_OF_TEXTS}"))
    if gained := overall_gain(overall):
        found.append(Text(gained))
    return found + recipe_blocks(result)


def recipe_blocks(result: Training) -> list[Block]:
    """The recipe and the files written."""
    recipe = result.recipe
    summary = (
        f"({recipe.steps:,} steps of {recipe.optimizer}, expected batch {recipe.batch_size:,}, "
        f"learning rate {recipe.lr:g}, {result.train_seconds:.1f} s)"
    )
    found: list[Block] = [Text(summary, "quiet")]
    if result.checkpoint:
        private = private_beside(result.checkpoint)
        found.append(Text(f"Saved {result.checkpoint}. Audits also use {private}: keep that as private as the data."))
    if result.release:
        found.append(Text(f"Saved {result.release}, with only the weights, preprocessing and privacy record."))
    return found


_KINDS = {"unseen": "Rare or unseen", "blank": "Blank", "far": "Far out of range"}


def predict_blocks(result: PredictResult) -> list[Block]:
    """How many rows went to each class, and which columns had unusual cells."""
    names = result.classes or result.labels or ()
    rows = [[name, f"{count:,}"] for name, count in zip(names, result.counts or (), strict=True)]
    summary: Block = Table(["Class", "Rows"] if result.classes else ["Label", "Positive rows"], rows)
    saved = f", and saved them in {result.file}" if result.file else ""
    shown: list[Block] = [
        Heading("Predictions"),
        Text(f"Scored {result.n:,} rows{saved}."),
        summary if rows else Text(f"The mean {'loss' if result.task else 'prediction'} is {AMOUNT.bare(result.mean)}."),
    ]
    for name, positive, threshold in zip(
        result.labels or [""], result.positive or (), result.threshold or (), strict=False
    ):
        of_label = f"For {name}, " * bool(name)
        shown.append(Text(f"{of_label}{positive!r} is predicted from a probability of {threshold:.6g} upward."))
    if not result.unusual or not result.unusual.by_column:
        return shown
    cells = [_row(each, result.n) for each in result.unusual.by_column]
    return [*shown, Heading("Unusual cells"), Table(["Column", "Cells", "Rows", "Share", "In training"], cells)]


def _row(cells: UnusualCells, total: int) -> list[str]:
    in_training = "" if cells.share_in_training is None else f"about {cells.share_in_training:.0%}"
    return [cells.column, _KINDS[cells.kind], f"{cells.n:,}", f"{cells.n / total:.1%}", in_training]


def export_blocks(result: ExportResult) -> list[Block]:
    """The file that was written."""
    if result.release is None:
        return [Text("Nothing was written.", "strong")]
    return [Text(f"Saved {result.release}, with only the weights, preprocessing and privacy record.", "strong")]


def card_blocks(result: CardResult) -> list[Block]:
    """The guarantee, what it means, what it was spent on, its limits, and what the model has learnt."""
    privacy = result.privacy
    found = privacy_blocks(privacy.replace(caveats=[]))
    if result.odds:
        neighbours = privacy.neighbours or f"add or remove one {privacy.unit}"
        text = f"It compares sets of training rows that {neighbours}. Whoever trained the model saw the data."
        found += [Text(text), Heading("What an attacker can do"), *_odds_blocks(result.odds, result.mu, privacy.unit)]
    if privacy.ledger:
        found.append(Heading("What ε was spent on"))
        for position, stage in enumerate(privacy.stages or (), 1):
            found += [Text(f"Stage {position}:"), _ledger_table(stage.ledger)]
        found += [] if privacy.stages else [_ledger_table(privacy.ledger)]
    if result.odds:
        found += [Heading("Taken as public"), Bullets(result.public)]
        found += [Heading("Not covered"), Bullets(result.not_covered)]
    if result.effects:
        found += effects_blocks(result.effects)
    if result.format_version is None:
        facts = [f"{result.file} is a Hugging Face model with no privacy record.", f"SHA-256: {result.sha256}"]
        return [*found, Heading("The file"), Bullets(facts)]
    kind = "release" if result.is_release else "checkpoint"
    if "release SHA-256" in result.setup:
        kind = "release for Hugging Face"
    if not result.is_release and result.format_version < 4:
        kind += ", which must not be shared"
    software = ", ".join(f"{name} {version}" for name, version in result.software.items()) or "not recorded"
    facts = [f"{result.file} is a {kind}, in format version {result.format_version}.", f"SHA-256: {result.sha256}"]
    return [*found, Heading("The file"), Bullets([*facts, f"Software: {software}."])]


def _odds_blocks(odds: Odds, mu: float | None, unit: str) -> list[Block]:
    rows = [[f"{100 * float(rate):g}%", f"{rounded_up(100 * found)}%"] for rate, found in odds.tpr_at_fpr.items()]
    found: list[Block] = [
        Text(
            f"Suppose that someone has the model and all the other data, and guesses whether one {unit} was trained "
            f"on. A coin would be right 50% of the time. They are right at most {rounded_up(100 * odds.best_guess)}% "
            "of the time."
        ),
        Table(["If they wrongly accuse", "They catch at most"], rows, labels=0),
    ]
    if mu is None:
        return found
    text = f"As Gaussian differential privacy, μ = {rounded_up(mu)}. Unlike the rest, it omits each entry's own δ."
    return [*found, Text(text)]


def _ledger_table(ledger: Entries) -> Table:
    rows = [
        [each.name, number(each.noise_multiplier), number(each.sample_rate), f"{each.steps:,}", number(each.delta)]
        for each in ledger
    ]
    return Table(["Entry", "Noise multiplier", "Sample rate", "Steps", "Own δ"], rows, whole=True)


def _cap_text(result: ScaffoldResult) -> str:
    if result.cap is not None:
        return f"Its cap is ε = {result.cap:g}."
    return f"To cap it, run `dpaudit budget account --account {result.account} --max-epsilon E` before the first."


def _cost_text(result: ScaffoldResult) -> str:
    trains = f"one model at ε = {result.epsilon:g}"
    if result.audit_runs > 1:
        trains = f"{result.audit_runs} models at ε = {result.epsilon:g} for the policy's cost rules"
    return (
        f"An audit trains {trains}, which could take the total to about {result.audit_total:.2g}. "
        "A sweep is charged for every seed at every ε, and costs far more."
    )


def scaffold_blocks(result: ScaffoldResult) -> list[Block]:
    """The files, the guesses in them, and the next command."""
    found: list[Block] = [
        Heading("Scaffold"),
        Text(f"Wrote {result.config} and {result.policy}, with no value from the rows."),
        Text(f"Every private run by that config is charged to {result.account}. {_cap_text(result)}"),
        Text(_cost_text(result)),
    ]
    if result.guesses:
        found += [Text("Check these guesses:"), Bullets(result.guesses)]
    return [*found, Text(f"Set your own limits, and run `dpaudit audit --config {result.config}`.", "strong")]
