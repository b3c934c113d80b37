"""Records what a release offers, for test_first_release.py to hold later releases to.

Run it with that release's source first on the path, from an empty folder that may be overwritten:

    PYTHONPATH=OLD_CHECKOUT python tests/compatibility/record.py OUTPUT.json

The stored models that it writes there belong in tests/fixtures/.
"""

import inspect
import json
import shlex
import sys
from pathlib import Path

import numpy as np
import typer
from typer.testing import CliRunner

import dpaudit
from dpaudit.cli.main import app

TABLE = "--data visits.csv --label paid --group sex"
SHORT = "--sigma 1.5 --steps 30 --seed 0"
SMALL = f"{TABLE} {SHORT} --width 4"
ATTACK = "--radius 0.05 --attack-steps 5"

# One stored model for each way of training.
MODELS = {
    "records": f"{SMALL} --drop person --release records.safetensors",
    "users": f"{SMALL} --user person --release users.safetensors",
    "centaur": f"{SMALL} --user person --personal-heads",
    "hidden-state": f"{TABLE} --drop person --hidden-state --sigma 8 --epochs 10 --seed 0",
    "continued": f"{TABLE} {SHORT} --drop person --init records.pt",
    "images": f"--data digits --arch linear {SHORT}",
    "open": f"{TABLE} --drop person --width 4 --no-privacy --steps 30 --seed 0",
}
# What a stored model gives may change only if it was wrong.
STORED = [
    *(f"disparity {name}.pt" for name in MODELS),
    "disparity records.safetensors --data visits.csv --group sex",
    "disparity records.pt --baseline open.pt --max-gap 0.9",
    "disparity records.pt --max-epsilon 0.1",
    "disparity records.pt --min-accuracy 0.7",
    "disparity absent.pt",
    "fnr records.pt",
    f"attack records.pt {ATTACK}",
    f"attack images.pt {ATTACK} --attack-rows 40",
    "membership records.pt --attack P",
    f"audit records.pt {ATTACK} --skip twin --against report.json",
    "disparity --predictions visits.csv --label paid --prediction age --threshold 45 --group sex --group job",
    f"exposure {TABLE} --drop person --top 3",
    "budget dpsgd --sigma 1 --sample-rate 0.01 --steps 1000 --fpr 0.01",
    "budget hidden-state --sigma 3 --records 600 --batch-size 60 --epochs 5 --lr 0.5 --convexity 0.1 --smoothness 1",
    "budget shuffle --users 1000 --local-epsilon 2",
    "budget random-init --epsilon 1",
    "budget init",
]
# What a seeded run gives may also change where training is improved.
SEEDED = [
    *(f"train {options} --out new.pt".replace("--release ", "--release new-") for options in MODELS.values()),
    f"train {SMALL} --drop person --clipping global-adapt --freeze 0.5 --average 0.9 --optimizer adam",
    f"train --data digits {SHORT} --augment 2 --steps 5",
    *(f"disparity {name}.pt --twin" for name in ("records", "users", "hidden-state", "continued")),
    "membership records.pt --attack all --references 2",
    f"fnr {SMALL} --drop person",
    f"audit {SMALL} --drop person {ATTACK}",
    f"canary {SMALL} --drop person --canaries 200",
    f"canary {SMALL} --drop person --canaries 50 --canary-kind input",
    f"compare-pretrain {SMALL} --drop person --seeds 2 --attack-rows 20",
    f"sweep sweep.yaml {TABLE} --drop person",
    "budget init --data digits --steps 2 --records 30 --width 8",
]
SWEEP = "grid: {sigma: [1, 4]}\nseeds: 2\nseed: 0\nsteps: 20\nwidth: 4\naudits: [fnr, attack]\nattack_steps: 3\n"


def write_inputs():
    rng = np.random.default_rng(0)
    lines = ["age,income,job,sex,person,paid"]
    for row in range(300):
        age, income = rng.integers(18, 80), round(rng.normal(50, 15), 1)
        job, sex = rng.choice(["farm", "office"]), rng.choice(["F", "M"])
        paid = int((age - 45) / 15 + (income - 50) / 10 + rng.normal(0, 0.5) > 0.3)
        lines.append(f"{age},{income},{job},{sex},p{row // 5},{paid}")
    Path("visits.csv").write_text("\n".join(lines) + "\n")
    Path("sweep.yaml").write_text(SWEEP)


def run(command):
    outcome = CliRunner().invoke(app, [*shlex.split(command), "--json"], catch_exceptions=False)
    # Seven figures keep the record small.
    document = json.loads(outcome.stdout or "null", parse_float=lambda text: float(f"{float(text):.7g}"))
    return {"exit_code": outcome.exit_code, "json": document}


def flags():
    """Each command's flags and arguments, and whether each is a switch, takes one value, or repeats."""

    def form(parameter):
        if getattr(parameter, "is_flag", False):
            return "switch"
        return "repeats" if parameter.multiple else "value"

    commands = typer.main.get_command(app).commands
    return {name: {each.opts[0]: form(each) for each in command.params} for name, command in commands.items()}


def functions():
    """Each public name, with the parameters that can be given by position."""
    found = {}
    for name in dpaudit.__all__:
        value = getattr(dpaudit, name)
        parameters = [] if inspect.isclass(value) else inspect.signature(value).parameters.values()
        found[name] = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return found


def json_keys():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    return {name: sorted(definition["properties"]) for name, definition in schema["$defs"].items()}


def main(output):
    from dpaudit.audits.rules import RULES  # Where the first release kept them.

    from dpaudit.config import Settings

    write_inputs()
    for name, options in MODELS.items():
        run(f"train {options} --out {name}.pt")
    Path("report.json").write_text(json.dumps(run(f"audit records.pt {ATTACK} --skip twin")["json"]) + "\n")
    sections = {
        "flags": flags(),
        "defaults": Settings().model_dump(mode="json", by_alias=True),
        "rules": {name: rule.is_share for name, rule in RULES.items()},
        "functions": functions(),
        "json_keys": json_keys(),
        "stored": {command: run(command) for command in STORED},
        "seeded": {command: run(command) for command in SEEDED},
    }
    blocks = []
    for title, section in sections.items():  # A line for each entry, so that a change to one is easy to review.
        lines = [f"  {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in section.items()]
        blocks.append(f' "{title}": {{\n' + ",\n".join(lines) + "\n }")
    Path(output).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
