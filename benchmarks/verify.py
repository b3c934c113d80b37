"""`verify` on the corpus of scripts: how often a sound one is accused, and how near the noise is measured.

python benchmarks/verify.py [--runs 20] [--faulty]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import dpaudit

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.verify.corpus import FAULTY, SCRIPTS, SOUND, is_named

FIRST_STEP = """import os, runpy, sys, torch
torch.Tensor.backward = lambda *arguments: os._exit(0)
sys.path.insert(0, {folder!r})
runpy.run_path({script!r}, run_name="__main__")
"""


def sound(runs):
    for name, options in SOUND.items():
        results = [dpaudit.verify(SCRIPTS / f"sound_{name}.py", **options) for _ in range(runs)]
        checks = [check for result in results for check in result.checks if check.rule == "noise_multiplier"]
        error = max((abs(check.value / check.limit - 1) for check in checks if check.value), default=1)
        others = {check.reason for result in results for check in result.checks if check.verdict != "pass"}
        print(
            f"{name}: {dict(Counter(each.verdict for each in results))}, largest error {error:.1%}", *others, flush=True
        )


def faulty(runs):
    for name, (options, _) in FAULTY.items():
        results = [dpaudit.verify(SCRIPTS / f"faulty_{name}.py", **options) for _ in range(runs)]
        named = sum(is_named(each, name) for each in results)
        print(f"{name}: {dict(Counter(each.verdict for each in results))}, named in {named}", flush=True)


def added_time():
    script, seconds = str(SCRIPTS / "sound_cnn.py"), []
    to_first_step = ["-c", FIRST_STEP.format(folder=str(SCRIPTS), script=script), "--batch-size", "256"]
    for command in (to_first_step, ["-m", "dpaudit", "verify", script, "--", "--batch-size", "256"]):
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        seconds.append(time.perf_counter() - start)
    print(f"A small CNN at batch 256 reaches its first step in {seconds[0]:.1f} s; verify takes {seconds[1]:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--faulty", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        added_time()
        (faulty if arguments.faulty else sound)(arguments.runs)
