"""What each command does, from settings to a judged result. The command line and the Python API share these.

Heavy imports wait until they are needed, so that bad options fail at once and --predictions needs no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from dpaudit.audits.disparity import DisparityResult
from dpaudit.audits.fnr import FnrResult
from dpaudit.audits.membership import MembershipResult
from dpaudit.audits.policy import judge, read_policy
from dpaudit.audits.pretrain import PretrainResult
from dpaudit.audits.results import Result
from dpaudit.audits.robustness import AttackResult, measure_robustness
from dpaudit.audits.rules import Figures
from dpaudit.audits.sweep import SweepResult
from dpaudit.config import Settings
from dpaudit.data.assemble import assemble, checked_for_training, load_source
from dpaudit.data.dataset import Dataset, Source
from dpaudit.errors import InputError

if TYPE_CHECKING:
    from dpaudit.audits.budget import BudgetResult
    from dpaudit.audits.canary import CanaryResult
    from dpaudit.audits.exposure import ExposureResult
    from dpaudit.audits.full import AuditResult
    from dpaudit.audits.subject import Subject
    from dpaudit.audits.train import TrainResult

R = TypeVar("R", bound=Result)
_TRAINING_ONLY = ("lr", "epsilon", "no_privacy", "out", "release", "init", "backbone")


@dataclass(frozen=True)
class Request:
    """A command's inputs. Only Python callers pass a module as the model, or a source or history."""

    settings: Settings
    model: Any = None
    source: Source | None = None
    history: Any = None

    def read(self) -> Source:
        return self.source or load_source(self.settings)

    def dataset(self) -> Dataset:
        return checked_for_training(assemble(self.read(), self.settings))

    def subject(self, retrains: bool = False) -> "Subject":
        from dpaudit.audits.opening import module_subject, open_subject

        if self.model is None:
            raise InputError("Name a model file, as in `dpaudit disparity model.pt`, or make one with `dpaudit train`.")
        if isinstance(self.model, str):
            subject = open_subject(self.model, self.settings, self.source)
        else:
            subject = module_subject(self.model, self.settings, self.source, self.history)
        if unused := [
            "--" + name.replace("_", "-") for name in _TRAINING_ONLY[retrains:] if name in self.settings.flags
        ]:
            subject.warnings.append(f"{' and '.join(unused)} had no effect, since the model is already trained.")
        return subject


def gated(run: Callable[[Request], tuple[R, Figures]]) -> Callable[[Request], R]:
    """Read the policy before the work, and judge the figures after it."""

    def command(request: Request) -> R:
        policy = read_policy(request.settings)
        result, figures = run(request)
        return result.model_copy(update={"checks": judge(policy, figures, request.settings) + result.checks})

    return command


@gated
def train(request: Request) -> tuple["TrainResult", Figures]:
    source = request.read()
    from dpaudit.audits.full import disparity_of
    from dpaudit.audits.train import TrainResult, train_subject

    subject, training = train_subject(source, request.settings, request.model)
    figures = Figures(subject.privacy, disparity=disparity_of(subject))
    return TrainResult(**training.fields(), **subject.common()).holding(subject.model), figures


@gated
def disparity(request: Request) -> tuple[DisparityResult, Figures]:
    if path := request.settings.predictions:
        from dpaudit.audits.predictions import disparity_of_predictions

        if request.model is not None:
            raise InputError("Give either a model or --predictions, not both.")
        result = disparity_of_predictions(path, request.settings)
    else:
        from dpaudit.audits.baselines import attach_baseline
        from dpaudit.audits.full import disparity_of

        subject = request.subject()
        disparity_of(subject)  # Bad options should surface before a twin is trained.
        attach_baseline(subject)
        result = DisparityResult(**disparity_of(subject, in_full=True).fields(), **subject.common())
    return result, Figures(result.privacy, disparity=result)


@gated
def fnr(request: Request) -> tuple[FnrResult, Figures]:
    from dpaudit.audits.fnr_measure import fnr_before_training, measure_fnr

    if request.model is None:
        result = fnr_before_training(request.read(), request.settings)
    else:
        subject = request.subject()
        result = FnrResult(**measure_fnr(subject).fields(), **subject.common())
    return result, Figures(result.privacy, fnr=result)


@gated
def attack(request: Request) -> tuple[AttackResult, Figures]:
    from dpaudit.audits.baselines import attach_baseline
    from dpaudit.audits.full import disparity_of

    subject = request.subject()
    attach_baseline(subject)
    figures = Figures(subject.privacy, disparity=disparity_of(subject), attack=(section := measure_robustness(subject)))
    return AttackResult(**section.fields(), **subject.common()), figures


@gated
def compare_pretrain(request: Request) -> tuple[PretrainResult, Figures]:
    source = request.read()
    from dpaudit.audits.pretrain_runs import compare_pretraining

    result = compare_pretraining(source, request.settings)
    return result, Figures(result.privacy)


@gated
def audit(request: Request) -> tuple["AuditResult", Figures]:
    from dpaudit.audits.regression import read_report, regressions

    old = read_report(request.settings.against) if request.settings.against else None
    from dpaudit.audits.full import audit_subject
    from dpaudit.audits.train import train_subject

    if request.model is None:
        result, figures = audit_subject(*train_subject(request.read(), request.settings))
    else:
        result, figures = audit_subject(request.subject(retrains=request.settings.membership))
    return result.model_copy(update={"checks": regressions(old, figures)}) if old else result, figures


def sweep(request: Request) -> SweepResult:
    policy = read_policy(request.settings)
    from dpaudit.audits.sweep_runs import run_sweep

    return run_sweep(request.settings, policy, request.source)


@gated
def membership(request: Request) -> tuple[MembershipResult, Figures]:
    from dpaudit.audits.membership_runs import measure_membership

    subject = request.subject(retrains=True)
    result = MembershipResult(**measure_membership(subject).fields(), **subject.common())
    return result, Figures(result.privacy, membership=result)


@gated
def canary(request: Request) -> tuple["CanaryResult", Figures]:
    source = request.read()
    from dpaudit.audits.canary import audit_with_canaries

    result = audit_with_canaries(source, request.settings)
    return result, Figures(result.privacy)


def exposure(request: Request) -> "ExposureResult":
    dataset = request.dataset()
    from dpaudit.audits.exposure import measure_exposure

    return measure_exposure(dataset, request.settings)


@gated
def budget(request: Request) -> tuple["BudgetResult", Figures]:
    from dpaudit.audits.budget import budget_of

    result = budget_of(request.model, request.settings)
    return result, Figures(result.privacy)
