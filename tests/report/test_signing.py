"""What a reviewer needs of a page."""

import hashlib
import re
from pathlib import Path

import matplotlib
import pytest
from bs4 import BeautifulSoup

from dpaudit.report.drawing import labels


@pytest.mark.slow
def test_the_page_says_what_was_judged(cli, people, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    Path("new.csv").write_text(Path("people.csv").read_text().replace(".", ".1"))
    data = "--data people.csv --test-data new.csv --label paid --group sex --group job --drop sex"
    cli.json(f"train {data} --epsilon 8 --steps 20 --seed 0")
    cli.json("audit model.pt --max-epsilon 9 --explain --remedy --seeds 2 --skip attack --report r.html --report r.md")
    page = BeautifulSoup(Path("r.html").read_text(), "html.parser")
    text = " ".join(page.main.get_text().split())
    for name in ("people.csv", "new.csv", "model.pt"):
        assert hashlib.sha256(Path(name).read_bytes()).hexdigest() in text
    first_screen = text[: text.index("Gate")]
    for words in ("paid", "400 test rows of new.csv", "1970-01-02", "private data", "PASS", "2 runs", "ε = 7.9"):
        assert words in first_screen
    assert all(
        words in text for words in ("age, income, job", "sex (not an input)", "job (an input too)", "Remedies tried")
    )
    for item in page.select("ul.strong li"):
        assert text.count(" ".join(item.get_text().split())) == 1
    assert "`" not in text and page.select("code")
    assert not re.search(r"--[a-z]", re.sub(r"`[^`]*`|\|.*", "", Path("r.md").read_text()))
    for table in page.select("table"):
        assert not re.search("worst", table.get_text(), re.I) or not re.search("Select|pos\\.|odds", table.get_text())


NAMES = [
    [
        f"a very long name that many of these groups share, and then {index}, and a long ending too"
        for index in range(3)
    ],
    ["x" * 40 + end for end in "ab"] + ["y" * 20 + middle + "y" * 20 for middle in "ab"],
    ["北京", "上海", "दिल्ली", "मुंबई"],
    ["_a", "_b", "c"],
]


@pytest.mark.parametrize("fonts", ["none", "path"])
@pytest.mark.parametrize("names", NAMES)
def test_names_stay_distinct_in_plots(names, fonts):
    with matplotlib.rc_context({"svg.fonttype": fonts}):
        found = labels(names)
    drawn = [re.sub(r"[^\x00-\u052f…]", "□", label) for label in found]  # As with no font for other scripts.
    assert len(set(drawn)) == len(names)
    assert all(len(label) <= 32 and not label.startswith("_") for label in found)
    assert fonts == "none" or drawn == found
