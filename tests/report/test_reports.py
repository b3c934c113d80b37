import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

NAMES = ["<script>document.title='x'</script>", "[red]a[/b]", "=1+1", "a|b*c*", "$\\bad{$", "\x1b[31mred"]
HOSTILE = "disparity --predictions p.csv --label y --prediction p --group g --max-gap 0.001"


@pytest.fixture
def hostile():
    with open("p.csv", "w", newline="") as file:
        rows = [[i % 2, i % 2 if name != NAMES[0] else 0, name] for name in NAMES for i in range(200)]
        csv.writer(file).writerows([["y", "p", "g"], *rows])


def chromium(*arguments):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --allow-file-access-from-files"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [program, *flags.split(), f"--user-data-dir={Path('profile').resolve()}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def measure_at_phone_width(page):
    """Lay the page out in a frame 360 pixels wide, and read back what the browser made of it."""
    Path("frame.html").write_text(
        f"""<iframe src="{page}" width="360" height="800" onload="const d = this.contentDocument;
        document.body.textContent = JSON.stringify({{
            overflow: d.documentElement.scrollWidth - d.documentElement.clientWidth,
            images: [...d.images].map(image => image.naturalWidth), scripts: d.scripts.length, text: d.body.innerText
        }}).replace(/[<>&]/g, c => '\\\\u00' + c.charCodeAt(0).toString(16))"></iframe>"""
    )
    return json.loads(
        re.search(r"<body>(.*)</body>", chromium("--dump-dom", Path("frame.html").resolve().as_uri()), re.S)[1]
    )


@pytest.mark.slow
def test_the_page_works_offline_at_phone_width_and_in_print(cli, model):
    cli.json(f"audit {model} --max-epsilon 1 --report r.html", code=1)
    assert not re.search(r'(src|href)="(?!data:)', Path("r.html").read_text())
    page = measure_at_phone_width("r.html")
    assert page["overflow"] == 0
    assert len(page["images"]) >= 4
    assert all(page["images"])
    assert all(word in page["text"] for word in ("FAIL", "Findings", "ε = ", "does not cover", "Settings"))
    chromium("--print-to-pdf=r.pdf", Path("r.html").resolve().as_uri())
    assert Path("r.pdf").stat().st_size > 20_000


def test_users_text_stays_text_in_a_browser(cli, hostile):
    cli.json(f"{HOSTILE} --report r.html", code=1)
    page = measure_at_phone_width("r.html")
    assert (page["scripts"], page["overflow"]) == (0, 0)
    assert all(name in page["text"] for name in NAMES[:5])


def test_users_text_stays_text_in_every_other_format(cli, hostile):
    shown = cli.run(f"{HOSTILE} --report r.md --report r.xml --report r.csv --report r.json --report r.png").out
    assert "[red]a[/b]" in shown
    assert "\x1b" not in shown
    markdown = Path("r.md").read_text()
    assert "<script>" not in markdown
    assert r"a\|b\*c\*" in markdown
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")
    assert any(NAMES[0] in failure.get("message") for failure in suite.iter("failure"))
    with open("r.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert {each["group"]["g"] for each in json.loads(Path("r.json").read_text())["by_group"]} == set(NAMES)
    assert Image.open("r.png").width > 500


def test_a_class_that_looks_like_a_formula_is_quoted_for_spreadsheets(cli):
    Path("p.csv").write_text("y,p\n=cmd(),=cmd()\n-1,-1\n")
    cli.json("disparity --predictions p.csv --label y --prediction p --report r.csv")
    with open("r.csv", newline="") as file:
        assert [row["class"] for row in csv.DictReader(file) if row["section"] == "by_class"] == [
            "-1",
            "'=cmd()",
        ]


def test_an_undecided_rule_is_no_pass_in_junit(cli, model):
    Path("policy.yaml").write_text("min_robust_accuracy: 0.1")
    cli.json(f"disparity {model} --policy policy.yaml --report r.xml", code=3)
    assert ElementTree.parse("r.xml").find("testsuite/testcase[@name='min_robust_accuracy']/error") is not None


@pytest.mark.parametrize(
    "command", ["disparity {} --twin", "fnr {}", "attack {} --twin --radius 0.01", "audit {} --max-gap 0.1"]
)
def test_tables_fit_80_columns_and_mark_the_worst(cli, model, command):
    shown = cli.run(command.format(model)).out
    assert max(map(len, shown.splitlines())) <= 80
    assert re.search(r"1( ×|, group =) minority <(worst|weakest)", shown)
    assert "…" not in shown


def test_hundreds_of_slices_show_the_worst_only(cli):
    Path("p.csv").write_text("y,p,g\n" + "".join(f"{i % 2},{i % 2 * (i % 301 != 7)},g{i % 301}\n" for i in range(3010)))
    shown = cli.run("disparity --predictions p.csv --label y --prediction p --group g").out
    assert "g7 <worst" in shown
    assert len(shown.splitlines()) < 160
