"""Whatever the first release offered keeps working. first-release.json was written by record.py from its source."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dpaudit
from dpaudit.config import Settings
from dpaudit.privacy.randomness import Randomness
from tests.compatibility import record
from tests.helpers import FIXTURES

OFFERED = json.loads(Path(__file__).with_name("first-release.json").read_text())
# Sentences may be reworded, and timings vary. These keys must still be there, with values of the same type.
NOT_FIGURES = {"warnings", "caveats", "findings", "assumptions", "summary", "reason", "train_seconds"}
# Figures that a later release has corrected: words of the command, and the part of the JSON that moved.
CORRECTED = {
    # The worst slice is now chosen as a sweep chooses it, and no longer by the top of its interval.
    ("compare-pretrain", "/json/results/pretrained_worst"),
    # dp-accounting's bound is tighter than Opacus's PRV. tests/privacy holds it to both.
    *(("--sigma", f"/json/privacy/{key}") for key in ("epsilon", "accountant")),
    # Before training, clip factors come from a miniature of the whole run, and no longer from its first steps.
    *(("fnr --data", f"/json/by_{part}/") for part in ("class", "cell")),
    ("budget dpsgd", "/json/tradeoff/tpr"),
    ("sweep", "/json/results/epsilon"),
    ("absent.pt", "/json: None became"),  # A failure printed no JSON, and now prints its error.
}


def differences(old, new, path=""):
    """Where `new` lacks or contradicts what `old` holds. It may hold more keys."""
    name = path.rpartition("/")[2]
    if name in NOT_FIGURES:
        return [] if type(old) is type(new) else [f"{path}: {new!r}"]
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old for line in differences(old[key], new.get(key, "absent"), f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for pair in zip(old, new, strict=True) for line in differences(*pair, path)]
    expected = pytest.approx(old, rel=1e-3, abs=1e-6) if isinstance(old, float) else old
    return [] if new == expected else [f"{path}: {old!r} became {new!r}"]


class FirstStream:
    """The first release's generator. With it, a seeded run must still repeat in every other respect."""

    def __init__(self, seed, index, steps_before, attempt):
        key = (index, steps_before, attempt) if steps_before or attempt else (index,)
        self.generator = np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))

    def poisson_batch(self, records, rate):
        return self.generator.choice(records, self.generator.binomial(records, rate), replace=False, shuffle=False)

    def fill_normal(self, out):
        self.generator.standard_normal(out=out, dtype=out.dtype)


@pytest.fixture
def first_generator(monkeypatch):
    branch = Randomness.branch

    def branch_as_before(self, attempt):
        branch(self, attempt)
        sampling, noise = (FirstStream(self._seed, index, self._steps_before, attempt) for index in (0, 1))
        self.poisson_batch, self.permutation = sampling.poisson_batch, sampling.generator.permutation
        self.fill_normal = noise.fill_normal

    monkeypatch.setattr(Randomness, "branch", branch_as_before)


def test_flags():
    # A flag that names one column is parsed as a list so that a repeat can be reported. The last still counts.
    found = differences(OFFERED["flags"], record.flags())
    assert [line for line in found if not line.endswith("'value' became 'repeats'")] == []


def test_config_keys_and_their_defaults():
    assert differences(OFFERED["defaults"], Settings().model_dump(mode="json", by_alias=True)) == []


def test_policy_rules(cli):
    Path("p.csv").write_text("y,p\n0,0\n1,1\n")
    Path("policy.yaml").write_text(
        "".join(f"{rule}: {0.5 if share else 2}\n" for rule, share in OFFERED["rules"].items())
    )
    outcome = cli.run("disparity --predictions p.csv --label y --prediction p --policy policy.yaml --json")
    assert [check["rule"] for check in json.loads(outcome.out)["checks"]] == list(OFFERED["rules"])


def test_public_names_and_positional_parameters():
    assert differences(OFFERED["functions"], record.functions()) == []
    assert issubclass(dpaudit.InputError, ValueError)


def test_json_keys():
    now = record.json_keys()
    assert {name: sorted(set(keys) & set(now[name])) for name, keys in OFFERED["json_keys"].items()} == OFFERED[
        "json_keys"
    ]


@pytest.mark.parametrize(
    ("section", "command"), [(section, command) for section in ("stored", "seeded") for command in OFFERED[section]]
)
def test_figures_and_exit_codes(section, command, first_generator):
    shutil.copytree(FIXTURES / "version-1", ".", dirs_exist_ok=True)
    corrected = tuple(path for words, path in CORRECTED if words in command)
    found = differences(OFFERED[section][command], record.run(command))
    if "users.pt" in command or "--user " in command:  # Intervals now allow for rows that share a user.
        found = [line for line in found if not line.partition(":")[0].endswith("ci")]
    assert [line for line in found if not line.startswith(corrected)] == []
