"""`budget dpsgd` and a long noise schedule, beside a script that calls dp-accounting. Each runs in a new process.

python benchmarks/accounting.py
"""

import statistics
import subprocess
import sys
import time

SCRIPT = """
import dp_accounting
accountant = dp_accounting.pld.PLDAccountant()
accountant.compose(dp_accounting.PoissonSampledDpEvent(0.01, dp_accounting.GaussianDpEvent(1)), 1000)
print(accountant.get_epsilon(1e-5))
"""
SCHEDULE = """
from dpaudit.privacy.accounting import spent
print(spent(tuple((1.5 * 0.9997**step, 0.05, 1) for step in range(1000)), 1e-5))
"""
RUNS = {
    "dp-accounting script": ["-c", SCRIPT],
    "budget dpsgd": ["-m", "dpaudit", "budget", "dpsgd", "--sigma", "1", "--sample-rate", "0.01", "--steps", "1000"],
    "1,000 noise values": ["-c", SCHEDULE],
}


def seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


rounds = [[seconds(arguments) for arguments in RUNS.values()] for _ in range(3)]
medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
for name, median in zip(RUNS, medians, strict=True):
    print(f"{name}: {median:.2f} s, {median / medians[0]:.2f}×")
