"""--min-cell."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import linalg

from dpaudit.gate.suppression import slices_to_hide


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
