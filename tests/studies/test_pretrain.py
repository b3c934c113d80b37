import numpy as np
import pytest

from dpaudit.config.commands import PublicOptions
from dpaudit.studies.public_data import split_public
from tests.helpers import data_spec, dataset_of

QUICK = "--seeds 2 --steps 5 --attack-rows 10 --lr 0.05 --scratch-lr 0.05"


@pytest.mark.slow
def test_pretraining_helps_until_the_features_rotate_away(cli):
    result = cli.json("compare-pretrain --shift 90 --shift 0 --seed 0 --attack-rows 100 --report r.html")
    near, far = result["results"]
    assert (near["verdict"], far["verdict"], result["hurts_from"]) == ("helps", "hurts", 90)
    assert near["difference"] == pytest.approx(near["pretrained"]["accuracy"] - near["scratch"]["accuracy"])
    assert far["pretrained_worst"]["accuracy"] < far["scratch_worst"]["accuracy"]
    assert near["pretrained_robust"]["accuracy"] > near["scratch_robust"]["accuracy"]
    assert result["scratch_lr"] > result["pretrained_lr"]


def test_the_public_share_is_disjoint_from_the_private_rows():
    dataset = dataset_of({"data": "digits"})
    private, public = split_public(dataset, data_spec({}), PublicOptions())
    assert len(private.train) + len(public.train) == len(dataset.train)
    assert not np.isin(public.train.hashes(), np.concatenate([private.train.hashes(), private.test.hashes()])).any()


def test_public_data_that_holds_the_private_rows_is_refused(cli):
    assert "also in digits" in cli.error("compare-pretrain --data digits --public-data digits")


def test_tables_cannot_be_rotated(cli, people):
    assert "cannot apply to table" in cli.error("compare-pretrain --data people.csv --label paid --shift 45")


@pytest.mark.parametrize(
    "options",
    [
        "--shift-kind padding --shift 2",
        "--shift-kind noise --shift 0.3 --tune head",
        "--public-data other.npz --shift 0",
        "--backbone backbone --shift 45",
        "--init public.pt",
    ],
)
@pytest.mark.slow
def test_other_shifts_and_sources(cli, options, backbone_folder):
    rng = np.random.default_rng(0)
    np.savez("other", x=rng.integers(256, size=(60, 12, 12, 3), dtype=np.uint8), y=np.arange(60) % 3)
    np.savez("same", x=rng.integers(256, size=(60, 8, 8), dtype=np.uint8), y=np.arange(60) % 3)
    cli.json("train --data same.npz --no-privacy --lr 0.01 --steps 2 --out public.pt")
    result = cli.json(f"compare-pretrain --data digits --epsilon 2 {QUICK} {options}")
    (only,) = result["results"]
    assert only["scratch"]["loss"] != only["pretrained"]["loss"]
    assert 1.98 <= result["privacy"]["epsilon"] <= 2
