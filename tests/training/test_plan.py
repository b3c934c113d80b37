"""One twin and one ledger, whichever command or mechanism is involved."""

from pathlib import Path

import numpy as np
import pytest

from dpaudit.errors import InputError
from dpaudit.privacy.ledger import history_of, spent_by
from dpaudit.training.mechanisms import MECHANISMS
from tests.helpers import make_plan, pld_epsilon, slow

SHORT = "--sigma 2 --steps 8"
WAYS = {
    "records": f"{SHORT} --clipping global-adapt --freeze 0.5",
    "users": f"{SHORT} --simulate-users 30",
    "hidden-state": "--hidden-state --sigma 20 --epochs 2",
    "continued": f"{SHORT} --init private.pt",
    "fine-tuned": f"{SHORT} --init public.pt",
    "head": f"{SHORT} --init public.pt --tune head",
}


def test_the_twin_tests_cover_every_mechanism():
    assert set(MECHANISMS) <= {*WAYS, "centaur"}


@pytest.mark.parametrize("way", [slow(way) if way in ("users", "continued", "fine-tuned") else way for way in WAYS])
def test_all_commands_build_the_same_twin(cli, way):
    np.savez("other", x=np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8), y=np.arange(60) % 10)
    cli.json("train --data other.npz --no-privacy --lr 0.01 --steps 2 --out public.pt")
    cli.json(f"train --data digits {SHORT} --out private.pt")
    options = f"--data digits {WAYS[way]} --seed 0"
    cli.json(f"train {options}")
    twin = cli.json("disparity model.pt --twin")["overall"]
    Path("s.yaml").write_text("methods: {only: {}}\nseeds: 1\naudits: twin")
    assert cli.json(f"sweep s.yaml {options}")["results"][0]["figures"]["privacy_cost"]["mean"] == pytest.approx(
        twin["privacy_cost"]
    )
    assert cli.json(f"audit {options} --skip fnr,attack")["disparity"]["overall"] == twin
    clean = cli.json("attack model.pt --twin --radius 0")["clean"]
    assert clean["privacy_cost"] == twin["privacy_cost"]
    assert clean.items() <= twin.items()


def test_personal_heads_have_a_twin_in_every_command(cli):
    options = f"--data digits {SHORT} --simulate-users 30 --personal-heads --arch mlp --width 8"
    cli.json(f"train {options}")
    assert cli.json("disparity model.pt --twin")["baseline"]["accuracy"] > 0.7
    Path("s.yaml").write_text("methods: {only: {}}\nseeds: 1\naudits: twin")
    assert "privacy_cost" in cli.json(f"sweep s.yaml {options}")["results"][0]["figures"]


def test_a_hidden_state_ledger_gives_what_was_spent_and_cannot_be_read_as_poisson():
    privacy = make_plan(hidden_state=True, sigma=None, epsilon=1, clip=None).privacy()
    assert 0.99 <= spent_by(privacy.ledger, privacy.delta).epsilon == privacy.epsilon <= 1
    assert (privacy.ledger[0].sample_rate, privacy.history) == (None, None)
    with pytest.raises(InputError, match="not DP-SGD's"):
        history_of(privacy.ledger)


def test_epsilon_follows_from_the_ledger_that_init_carries_forward(cli):
    cli.json("train --sigma 2 --steps 10 --clipping global-adapt --out first.pt")
    privacy = cli.json("train --sigma 1 --steps 5 --init first.pt")["privacy"]
    assert [entry["name"] for entry in privacy["ledger"]] == ["gradients and clipping counts", "gradients"]
    history = [[entry[key] for key in ("noise_multiplier", "sample_rate", "steps")] for entry in privacy["ledger"]]
    assert privacy["history"] == history
    assert privacy["epsilon"] == pytest.approx(pld_epsilon(history, 1e-5), rel=0.01)
