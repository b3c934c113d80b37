"""Time and peak memory of `disparity --predictions` on a million rows: python benchmarks/predictions.py"""

import os
import tempfile

import numpy as np
from scale import measure

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    rng, rows = np.random.default_rng(0), 10**6
    y, scores = rng.integers(2, size=rows), rng.random(rows)
    columns = (
        np.arange(rows),
        y,
        (scores + y > 0.8).astype(int),
        scores,
        rng.choice(["F", "M"], rows),
        rng.integers(18, 90, rows),
    )
    with open("p.csv", "w") as file:
        file.write("id,y,p,score,sex,age\n")
        file.writelines(
            ",".join(map(str, row)) + "\n" for row in zip(*(each.tolist() for each in columns), strict=True)
        )
    for options in ("--prediction p", "--prediction score --threshold 0.5"):
        seconds, memory = measure(f"disparity --predictions p.csv --label y {options} --group sex --bin age=4")
        print(f"{options}: {seconds:.1f} s, {memory:.2f} GB")
