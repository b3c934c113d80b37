"""How each function appears on the command line. Its flags follow from the options that it takes."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from dpaudit.api import audits, models, studies
from dpaudit.api.options import OPTIONS, command_name

# The headings of `dpaudit --help`.
CORE, MORE, PRIVACY = "Train and audit", "Explore", "Audit the privacy itself"


@dataclass(frozen=True)
class Command:
    """A function, with its help."""

    function: Callable[..., Any]
    question: str
    example: str
    common: str  # The options that `--help` shows, with spaces between them.
    argument: Literal["MODEL", "[MODEL]", "[CONFIG]", "KIND", "[SCRIPT]"] | None = None
    panel: str = CORE
    default_out: str | None = None  # The function itself saves nothing unless it is told where.
    printed: Callable[[Any], Iterable[str] | None] | None = None  # What to print in place of its view, if anything.

    @property
    def name(self) -> str:
        """What the user types."""
        return command_name(self.function)

    @property
    def options(self) -> tuple[str, ...]:
        """It takes these, and refuses any other."""
        return OPTIONS[self.name]


def _scores(result: Any) -> Iterable[str] | None:
    from dpaudit.audits.predict.writing import printed

    return None if result.file else printed(result.csv, for_terminal=sys.stdout.isatty())


# In the order that help lists them.
_LISTED = (
    Command(
        models.train,
        question="Train with DP-SGD; what ε was spent?",
        example="train --data adult.csv --label Salary --group sex --epsilon 1",
        common="data test_data label task group drop user epsilon delta no_privacy balance arch epochs batch_size lr "
        "out release account seed policy report as_json",
        default_out="model.pt",
    ),
    Command(
        audits.disparity,
        question="Which classes and groups are served worse, and how much of that is due to privacy?",
        example="disparity model.pt --twin",
        argument="[MODEL]",
        common="twin baseline data label task group bin arch positive predictions prediction score threshold policy "
        "report_epsilon report as_json",
    ),
    Command(
        studies.explain,
        question="Is a slice's cost due to clipping or to noise?",
        example="explain model.pt --workers 2",
        argument="MODEL",
        common="seeds data test_data group arch workers report as_json",
    ),
    Command(
        studies.remedy,
        question="Which recipe serves the worst slice best at this ε?",
        example="remedy model.pt --out remedied.pt --workers 2",
        argument="[MODEL]",
        common="goal max_accuracy_loss data label group epsilon arch radius public_data out release workers report "
        "as_json",
        default_out="remedied.pt",
    ),
    Command(
        audits.fnr,
        question="Feature-to-noise ratio: whose features drown in the noise? Without a model, before training.",
        example="fnr --data digits --epsilon 1",
        argument="[MODEL]",
        common="data label group arch epsilon sigma clip batch_size epochs policy report as_json",
    ),
    Command(
        audits.attack,
        question="How much accuracy survives an adversary, and for whom?",
        example="attack model.pt --radius 2/255 --radius 8/255",
        argument="MODEL",
        common="radius norm strength attack_rows twin data group arch bounds min_robust_accuracy policy report as_json",
    ),
    Command(
        studies.compare_pretrain,
        question="Does public pre-training help or hurt at equal ε, as the data shifts?",
        example="compare-pretrain --data digits --shift 0 --shift 90",
        common="data label group epsilon public_data backbone shift shift_kind seeds workers report as_json",
    ),
    Command(
        studies.audit,
        question="All that applies, in one report, judged against a policy. Without a model, trains one first.",
        example="audit model.pt --policy policy.yaml --report report.html",
        argument="[MODEL]",
        common="data label task group arch epsilon out radius skip explain remedy seeds policy max_epsilon against "
        "report_epsilon report as_json",
    ),
    Command(
        models.predict,
        question="Score new rows, as CSV on stdout, or in --out as CSV, Excel or Parquet.",
        example="predict model.safetensors --data new.csv --out scores.csv",
        argument="MODEL",
        common="data out threshold top_share positive reasons arch as_json",
        printed=_scores,
    ),
    Command(
        models.export,
        question="Write a stored model to share: as a release, ONNX, SQL or a folder.",
        example="export model.pt --out model.safetensors",
        argument="MODEL",
        common="out policy max_epsilon as_json",
    ),
    Command(
        models.card,
        question="What does this model's ε promise, and what does it leave out?",
        example="card model.safetensors --report card.md",
        argument="MODEL",
        common="account report policy max_epsilon as_json",
    ),
    Command(
        studies.scaffold,
        question="Write a config, a policy and an account to start from.",
        example="scaffold --data adult.csv",
        panel=MORE,
        common="data test_data label task group out max_epsilon as_json",
    ),
    Command(
        studies.sweep,
        question="Which ε, and how much data? With a config, how do the answers move with any setting?",
        example="sweep --data adult.csv --label Salary --group sex --policy policy.yaml",
        argument="[CONFIG]",
        panel=MORE,
        common="data label task group epsilon audits seeds workers scheduler policy report as_json",
    ),
    Command(
        audits.membership,
        question="What leaks in practice, and about whom?",
        example="membership model.pt --attack all --references 4",
        argument="MODEL",
        panel=PRIVACY,
        common="attack references data test_data group arch workers policy report as_json",
    ),
    Command(
        audits.verify,
        question="Does this training script do what its ε assumes?",
        example="verify train.py -- --epochs 10",
        argument="[SCRIPT]",
        panel=PRIVACY,
        common="sigma sample_rate steps delta clip python module time_limit policy report as_json",
    ),
    Command(
        audits.canary,
        question="Is the claimed ε believable? Trains once with canaries, and exits 1 if they refute it.",
        example="canary --epsilon 4",
        panel=PRIVACY,
        common="canary_kind canaries data label task epsilon sigma arch seed report as_json",
    ),
    Command(
        audits.exposure,
        question="Which records are most exposed?",
        example="exposure --data digits --record 5 --report query.png",
        panel=PRIVACY,
        common="data label group top record max_records kernel report as_json",
    ),
    Command(
        audits.budget,
        question="What does it cost? KIND is dpsgd, account, tuning, hidden-state, shuffle, random-init or init.",
        example="budget dpsgd --sigma 1 --sample-rate 0.01 --steps 1000 --delta 1e-5",
        argument="KIND",
        panel=PRIVACY,
        common="sigma epsilon delta sample_rate records batch_size steps epochs users local_epsilon account "
        "max_epsilon report as_json",
    ),
)
COMMANDS = {command.name: command for command in _LISTED}
