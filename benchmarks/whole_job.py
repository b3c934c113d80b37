"""`dpaudit audit` on Adult, from start to report, against the same work in Opacus, Fairlearn and torchattacks.

    python benchmarks/whole_job.py adult.csv

Each side trains the same MLP at ε 1 and a twin, gives accuracy by group with intervals, attacks both models at
three radii, and writes a page with a plot. Each is timed in a fresh process, as the median of three.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EPOCHS, BATCH, RADII = 20, 512, (0.01, 0.02, 0.05)


def glue(path):
    import pandas as pd
    import torch
    import torchattacks
    from fairlearn.metrics import MetricFrame
    from opacus import PrivacyEngine
    from sklearn.metrics import accuracy_score
    from sklearn.model_selection import train_test_split
    from torch import nn

    table = pd.read_csv(path, skipinitialspace=True)
    y = torch.tensor((table.pop("Salary") == ">50K").to_numpy()).long()
    encoded = pd.get_dummies(table).astype("float32")
    x = torch.tensor(((encoded - encoded.min()) / (encoded.max() - encoded.min())).to_numpy())
    train, test = train_test_split(range(len(x)), test_size=0.2, stratify=y, random_state=0)
    parts = []
    for is_private in (True, False):
        net = nn.Sequential(
            nn.Flatten(), nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )
        model, optimizer, loss = net, torch.optim.SGD(net.parameters(), 0.05, 0.9), nn.CrossEntropyLoss()
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[train], y[train]), BATCH, shuffle=True)
        if is_private:
            model, optimizer, loss, loader = PrivacyEngine().make_private_with_epsilon(
                module=net, optimizer=optimizer, criterion=loss, data_loader=loader, epochs=EPOCHS, target_epsilon=1,
                target_delta=1e-5, max_grad_norm=1, grad_sample_mode="ghost",
            )  # fmt: skip
        for _ in range(EPOCHS):
            for inputs, labels in loader:
                optimizer.zero_grad()
                loss(model(inputs), labels).backward()
                optimizer.step()
        net = model.to_standard_module() if is_private else net
        groups = table.iloc[test][["sex"]].assign(label=y[test].numpy())
        frame = MetricFrame(
            metrics=accuracy_score, y_true=y[test].numpy(), y_pred=net(x[test]).argmax(1).numpy(),
            sensitive_features=groups, n_boot=100, ci_quantiles=[0.025, 0.975],
        )  # fmt: skip
        parts.append(pd.concat([frame.by_group, *frame.by_group_ci], axis=1).to_html())
        frame.by_group.plot.barh().figure.savefig(f"{is_private}.svg")
        for radius in RADII:
            moved = torchattacks.PGD(net, radius, 2.5 * radius / 20, 20)(x[test][:, None, None], y[test])
            parts.append(f"<p>{radius}: {(net(moved).argmax(1) == y[test]).float().mean():.3f}</p>")
    Path("glue.html").write_text("".join(parts))


def main(path):
    audit = f"-m dpaudit audit --label Salary --group sex --epsilon 1 --quiet --report a.html --data {path}"
    commands = {
        "glue": [__file__, path, "glue"],
        "dpaudit, the same MLP": f"{audit} --arch mlp --epochs {EPOCHS} --batch-size {BATCH}".split(),
        "dpaudit, its defaults": audit.split(),
    }
    times = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            for name, command in commands.items():
                start = time.perf_counter()
                subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, check=True)
                times[name].append(time.perf_counter() - start)
    for name, each in times.items():
        seconds = statistics.median(each)
        print(f"{name}: {seconds:.1f} s, {statistics.median(times['glue']) / seconds:.2f} times as fast")


if __name__ == "__main__":
    (glue if sys.argv[2:] else main)(str(Path(sys.argv[1]).resolve()))
