"""Encodings: names keep their spelling, or the user is told."""

from pathlib import Path

import pytest

COMMAND = "disparity --predictions p.csv --label y --prediction p --group g"
WESTERN = [
    ["Müller", "Weiß", "Jäger"],
    ["Hélène", "François", "Zoë"],
    ["Muñoz", "José", "Ibáñez"],
    ["João", "Conceição"],
    ["Åse", "Søren", "Næss"],
    ["Niccolò", "Œuvre – 5 €"],
]


def write(names, encoding):
    rows = "".join(f"{index % 2},1,{name}\n" for name in names for index in range(3))
    Path("p.csv").write_bytes(f"y,p,g\n{rows}".encode(encoding))


def groups(result):
    return {each["group"]["g"] for each in result["by_group"]}


def guesses(result):
    return [each["details"]["file"] for each in result["notices"] if each["code"] == "encoding-guessed"]


@pytest.mark.parametrize("names", WESTERN, ids=lambda names: ascii(names[0]))
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_western_names_survive_and_only_a_guess_is_reported(cli, names, encoding):
    write(names, encoding)
    result = cli.json(COMMAND)
    assert groups(result) == set(names)
    assert guesses(result) == (["p.csv"] if encoding == "cp1252" else [])


@pytest.mark.parametrize(
    "names", [["男性", "女性"], ["山", "川", "海", "空"], ["ア", "ヂ"], ["晋", "生", "青"], ["宿", "叔", "淑"]]
)
def test_distinct_names_in_another_code_page_never_merge(cli, names):
    write(names, "shift_jis")
    outcome = cli.run(COMMAND)
    assert "--encoding" in outcome.err
    assert outcome.code == 2 or len(groups(cli.json(COMMAND))) == len(names)
    declared = cli.json(f"{COMMAND} --encoding shift_jis")
    assert (groups(declared), guesses(declared)) == (set(names), [])


def test_western_spellings_still_merge_under_a_guess(cli):
    write(["café", "café", "CAFÉ"], "cp1252")
    assert groups(cli.json(COMMAND)) == {"café"}


def test_a_declared_encoding_wins_or_is_an_error(cli):
    write(["é"], "utf-8")
    assert groups(cli.json(f"{COMMAND} --encoding latin-1")) == {"Ã©"}
    write(["é"], "cp1252")
    assert "not utf-8 text" in cli.error(f"{COMMAND} --encoding utf-8")


def test_a_guess_at_a_config_is_reported_also_when_it_causes_an_error(cli):
    Path("p.csv").write_bytes("y,p,пол\n0,0,м\n1,1,ж\n".encode("cp1251"))
    Path("c.yaml").write_bytes("group: пол".encode("cp1251"))
    command = "disparity --predictions p.csv --label y --prediction p --config c.yaml"
    assert guesses(cli.json(command)) == ["c.yaml", "p.csv"]
    assert "пол" in cli.json(f"{command} --encoding cp1251")["gaps"]["group"]
    Path("p.csv").write_text("y,p,пол\n0,0,м\n1,1,ж\n", encoding="utf-8")
    assert "c.yaml is not UTF-8" in cli.error(command)
