"""--min-cell."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import dpaudit
from dpaudit.gate.small_cells import slices_to_hide
from dpaudit.studies.findings import who_is_hurt
from tests.helpers import slow


@pytest.mark.parametrize("seed", range(30))
def test_no_small_slice_follows_from_what_is_shown(seed):
    rng = np.random.default_rng(seed)
    people = rng.choice([1, 2, 30, 60, 90], (rng.integers(2, 4), 4, 3), p=[0.15, 0.1, 0.25, 0.25, 0.25])
    people[:, 3] = np.minimum(people[:, 3], rng.choice([1, 99]))
    columns, members = [None, "g", "h"], {}
    for axes in [*itertools.combinations(range(3), 1), *itertools.combinations(range(3), 2)]:
        for index in np.ndindex(*(people.shape[axis] for axis in axes)):
            key = frozenset((columns[axis], str(at)) for axis, at in zip(axes, index, strict=True))
            members[key] = np.all(
                [np.indices(people.shape)[axis] == at for axis, at in zip(axes, index, strict=True)], 0
            ).ravel()
    sizes = {key: int(people.ravel()[member].sum()) for key, member in members.items()}
    hidden = slices_to_hide(sizes, 12)
    shown = np.array([np.ones(people.size), *(member for key, member in members.items() if key not in hidden)])
    free = linalg.null_space(shown)
    for key in (key for key, n in sizes.items() if n < 12):
        assert key in hidden
        assert np.abs(members[key] @ free).max() > 1e-6
    assert hidden or min(sizes.values()) >= 12


def test_no_format_names_a_small_group_and_the_verdict_stays(cli, people):
    rows = [[*row, "Solo" if index == 5 else "NEWS"[index % 4]] for index, row in enumerate(people[1:])]
    Path("d.csv").write_text("\n".join(map(",".join, [[*people[0], "place"], *rows])))
    Path("t.csv").write_text(Path("d.csv").read_text().replace(".", ".1"))
    Path("p.yaml").write_text(
        "min_group_accuracy: 0.3\nmax_group_gap: 0.9\nmin_accuracy: 0.1\nmax_equalized_odds_gap: 1"
    )
    cli.json(
        "train --data d.csv --test-data t.csv --label paid --group place --group sex --epsilon 8 --steps 20 --seed 0"
    )
    command = "audit model.pt --policy p.yaml --radius 0.01 --attack-steps 1 --membership --references 1"
    whole = json.loads(cli.run(f"{command} --json").out)
    reports = [f"r.{suffix}" for suffix in ("json", "md", "html", "csv", "xml", "svg")]
    outcome = cli.run(f"{command} --min-cell 10 " + " ".join(f"--report {path}" for path in reports))
    assert "Solo" in json.dumps(whole)
    for text in (outcome.out, outcome.err, *(Path(path).read_text() for path in reports)):
        assert "Solo" not in text
    shown = json.loads(Path("r.json").read_text())
    assert [each["verdict"] for each in shown["checks"]] == [each["verdict"] for each in whole["checks"]]
    assert shown["disparity"]["overall"]["accuracy"] == whole["disparity"]["overall"]["accuracy"]
    places = [each["n"] for each in shown["disparity"]["by_group"] if list(each["group"]) == ["place"]]
    assert len(places) <= 3 and 400 - sum(places) >= 10
    assert '"n": 1,' not in Path("r.json").read_text()


def test_it_copes_with_every_slice_being_hidden(cli, model):
    result = cli.json(f"audit {model} --min-cell 3000 --radius 0.01 --attack-steps 1 --report r.html")
    assert result["disparity"]["by_class"] == result["disparity"]["by_cell"] == result["fnr"]["by_class"] == []


def screening(seed):
    """Clinics within regions, and boards that cut across those. Some clinics have few ill patients, or few mistakes."""
    rng, rows = np.random.default_rng(seed), []
    for clinic in range(8):
        for ill in (0, 1):
            n = rng.choice([2, 60, 150, 300], p=[0.08, 0.3, 0.32, 0.3])
            wrong = min(n, rng.choice([1, 15, 25], p=[0.08, 0.46, 0.46]))
            place = f"c{clinic}", f"r{clinic // 2}", ["b0", "b1", "b1", "b0", "b2", "b3", "b3", "b3"][clinic]
            rows += [(ill, ill ^ (row < wrong), *place) for row in range(n)]
    frame = pd.DataFrame(rows, columns=["y", "p", "clinic", "region", "board"])
    frame.to_csv("p.csv", index=False)
    return frame


def of_predictions(groups, **options):
    return dpaudit.disparity(predictions="p.csv", label="y", prediction="p", group=groups, positive="1", **options)


@pytest.mark.parametrize(
    "groups", [["clinic"], ["region", "clinic"], ["board", "region"], ["board", "region", "clinic"]]
)
@pytest.mark.parametrize("seed", [0, 1, 2, slow(3), slow(4), slow(5)])
def test_no_small_count_follows_from_any_figures_of_a_report(groups, seed):
    kinds = screening(seed).value_counts().reset_index()
    is_right, is_ill, is_flagged = kinds.y == kinds.p, kinds.y == 1, kinds.p == 1

    def rows_of(each):
        named = (each.group or {}) | ({} if each.class_name is None else {"y": int(each.class_name)})
        return np.all([kinds.y >= 0, *(kinds[column] == value for column, value in named.items())], 0)

    def counts_of(each):
        """Whatever a reader gets by multiplying the slice's figures out."""
        given = {"n": True, "accuracy": is_right, "base_rate": is_ill, "selection_rate": is_flagged}
        given |= {"true_positive_rate": is_ill & is_flagged, "false_positive_rate": ~is_ill & is_flagged}
        return [rows_of(each) & which for name, which in given.items() if getattr(each, name) is not None]

    whole, shown = (
        [each.overall, *each.by_class, *each.by_group, *each.by_cell]
        for each in (of_predictions(groups), of_predictions(groups, min_cell=10))
    )
    free = linalg.null_space(np.array([count for each in shown for count in counts_of(each)], float))
    for each in whole:
        for count in (rows_of(each), rows_of(each) & is_right, rows_of(each) & ~is_right):
            if 0 < kinds["count"][count].sum() < 10:
                assert np.abs(np.array(count, float) @ free).max(initial=0) > 1e-6, each.title
    assert len(shown) > 3


def sites(*rows):
    lines = [f"{row % 2},{row % 2 ^ (row < wrong)},{site}" for site, n, wrong in rows for row in range(n)]
    Path("p.csv").write_text("\n".join(["y,p,site", *lines]))
    Path("policy.yaml").write_text(
        "max_group_gap: 0.2\nmin_group_accuracy: 0.7\nslices: {site=city: {min_accuracy: 0.5}}"
    )
    return [of_predictions(["site"], policy="policy.yaml", min_cell=least) for least in (None, 10)]


def test_a_headline_is_kept_or_withheld_but_never_changed():
    large = ("city", 1000, 100), ("town", 900, 180), ("rural", 300, 134)
    whole, shown = sites(*large, ("island", 8, 2))
    assert [each.name for each in shown.by_group] == ["city", "rural"]
    assert shown.gaps.group["site"].value == whole.gaps.group["site"].value == pytest.approx(0.9 - 166 / 300)
    assert [(each.value, each.verdict) for each in shown.checks] == [
        (each.value, each.verdict) for each in whole.checks
    ]
    assert shown.gaps.group["site"].ci is None and shown.checks[2] == whole.checks[2]

    whole, shown = sites(*large, ("island", 8, 8))
    assert shown.gaps.group["site"].value is None and shown.checks[0].value is None
    assert "cannot be said" in who_is_hurt(shown) and "island" in who_is_hurt(whole)
    assert "island" not in shown.model_dump_json()


def test_a_report_without_small_counts_is_left_whole():
    whole, shown = sites(("city", 1000, 100), ("town", 900, 180))
    assert shown.hidden_slices == 0
    assert (shown.gaps, shown.by_group, shown.checks) == (whole.gaps, whole.by_group, whole.checks)


def test_a_baseline_with_one_mistake_in_a_slice_does_not_show_it():
    rows = [
        f"{i % 2},{i % 2 ^ (i < 60)},{i % 2 ^ (i < wrong)},{g}"
        for g, wrong in zip("abc", (1, 40, 40), strict=True)
        for i in range(400)
    ]
    Path("p.csv").write_text("\n".join(["y,p,base,g", *rows]))
    first = of_predictions(["g"], baseline_prediction="base", min_cell=10, report="r.html").by_group[0]
    assert (first.name, first.accuracy) == ("a", 0.85)
    assert first.baseline_accuracy is first.privacy_cost is first.baseline_false_positive_rate is None


def test_one_false_alarm_among_many_classes_is_not_shown():
    def guess(g, i):
        return (i + 1) % 3 if i < 90 and (i % 3 or g != "a" or i == 0) else 2 if i < 90 else i % 3

    Path("p.csv").write_text("\n".join(["y,p,g", *(f"{i % 3},{guess(g, i)},{g}" for g in "abc" for i in range(600))]))
    whole, shown = (of_predictions(["g"], min_cell=least).by_group for least in (None, 10))
    assert whole[0].false_positive_rate == 1 / 400
    assert [each.false_positive_rate for each in shown] == [None, None, whole[2].false_positive_rate]
