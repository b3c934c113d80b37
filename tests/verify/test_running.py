"""How `verify` starts a script and contains it. Most scripts here check themselves, and train nothing."""

import json
import os
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from textwrap import dedent

import pytest
import torch

import dpaudit
from dpaudit.verify import copying, launch
from dpaudit.verify.host.request import NO_OVERLAY, Request
from tests.forking import host_in_copy

DONE = "\nraise SystemExit('reached the end')"
TRAINING = """
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(2000, 40)
model = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3)).cuda()
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.1),
    data_loader=DataLoader(TensorDataset(X, X[:, :3].argmax(1)), 50, pin_memory=True, num_workers=1),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for x, y in loader:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x.to("cuda:0")), y.cuda(non_blocking=True)).backward()
    optimizer.step()
"""


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(launch, "_run", host_in_copy)


@pytest.fixture
def copied(monkeypatch):
    """As on a system that allows no overlay."""

    def run(command, log, seconds):
        if Request.read(log.parent).copy:
            return host_in_copy(command, log, seconds)
        (log.parent / NO_OVERLAY).touch()
        return 0

    monkeypatch.setattr(launch, "_run", run)


@pytest.fixture
def overlaid(monkeypatch, forked):
    monkeypatch.setattr(launch, "in_copy", lambda *_: pytest.skip("this system allows no overlay"))


@pytest.fixture(params=["overlaid", "copied"])
def contained(request):
    request.getfixturevalue(request.param)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(dedent(text))


def notebook(*cells):
    made = [{"cell_type": "code", "source": dedent(each).strip("\n").splitlines(keepends=True)} for each in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *made], "nbformat": 4})


def error_of(*arguments, **options):
    with pytest.raises(dpaudit.InputError) as caught:
        dpaudit.verify(*arguments, **options)
    return str(caught.value)


def reaches_the_end(*arguments, **options):
    assert error_of(*arguments, **options).endswith("failed: reached the end")


def state(folder):
    """Of every entry, without following links."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


WRITER = """
    import os, shutil, sqlite3, subprocess, sys, tempfile
    from pathlib import Path
    import numpy as np, torch

    project = Path(__file__).resolve().parents[1]
    os.system(f"echo new > {project}/log.txt; rm {project}/gone.txt")
    assert (project / "log.txt").read_text() == "new\\n" and not (project / "gone.txt").exists()
    torch.save({}, sys.argv[1])
    np.ones(3).tofile(sys.argv[2].removeprefix("--scores="))
    with tempfile.NamedTemporaryFile(delete=False) as draft:
        os.replace(draft.name, project / "best.pt")
    sqlite3.connect(project / "runs.db").executescript("create table runs (name)")
    shutil.rmtree(project / "out")
    os.makedirs(project / "out")
    assert os.listdir(project / "out") == []
    (project / "last").rename(project / "previous")
    assert (project / "previous/model.pt").read_text() == "mine"
    assert (project / "data/rows.csv").read_text() == (project / "../store/rows.csv").read_text() == "mine"
    (project / "data/rows.csv").write_text("new")
    Path(os.getcwd(), "new.txt").write_text("new")
    os.chmod(__file__, 0o400)
"""


@pytest.mark.parametrize(("directory", "script"), [("project", "src/train.py"), ("other", "../project/src/train.py")])
def test_no_file_is_changed_and_the_script_sees_its_own_writes(contained, tmp_path, monkeypatch, directory, script):
    names = ["log.txt", "gone.txt", "best.pt", "model.pt", "out/log.txt", "last/model.pt", "pyproject.toml"]
    write(dict.fromkeys([*(f"project/{name}" for name in names), "store/rows.csv", "other/scores"], "mine"))
    write({"project/src/train.py": dedent(WRITER) + DONE, "project/runs.db": ""})
    Path("project/data").symlink_to(tmp_path / "store")
    before = state(tmp_path)
    monkeypatch.chdir(directory)
    reaches_the_end(script, [f"{tmp_path}/project/model.pt", f"--scores={tmp_path}/other/scores"])
    assert state(tmp_path) == before


def test_an_overlay_keeps_every_path_and_copies_no_data(overlaid, tmp_path, monkeypatch):
    code = f"""
        import os
        assert (os.getcwd(), __file__) == ("/", "{tmp_path}/train.py")
        assert os.path.getsize("{tmp_path}/huge") == 2**40
        open("{tmp_path}/kept", "w").write("new")
    """
    write({"train.py": dedent(code) + DONE, "kept": "mine", "huge": ""})
    os.truncate("huge", 2**40)
    monkeypatch.chdir("/")
    reaches_the_end(tmp_path / "train.py")
    assert (tmp_path / "kept").read_text() == "mine"
    (tmp_path / "huge").unlink()


def test_a_copy_links_what_is_large_and_says_so(copied, monkeypatch):
    monkeypatch.setattr(copying, "_MOST_BYTES", 40_000)
    code = """
        import os
        assert [name for name in sorted(os.listdir()) if os.path.islink(name)] == [".git", "env", "rows"]
        assert len(open("rows").read()) == 20_000
    """
    write({"train.py": code, "rows": "x" * 20_000, ".git/HEAD": "", "env/pyvenv.cfg": ""})
    (warning,) = dpaudit.verify("train.py").warnings
    assert f"{Path('rows').resolve()} was too much to copy" in warning


def test_an_error_names_the_users_own_paths(contained, tmp_path):
    write({"train.py": "import os\nopen(os.path.abspath('absent.csv'))"})
    assert error_of("train.py").endswith(f"directory: '{tmp_path}/absent.csv' (train.py:2)")


def running(marker):
    found = subprocess.run(["grep", "-laFf", "-", *Path("/proc").glob("[0-9]*/cmdline")], input=marker, **QUIET)
    return found.stdout.split()


QUIET = {"capture_output": True, "text": True}
DAEMON = """
    import os, subprocess, sys, time
    subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM; sleep 60; :", sys.argv[1]])
"""


def test_a_daemon_ends_with_the_run(forked, tmp_path):
    write({"train.py": dedent(DAEMON) + DONE})
    reaches_the_end("train.py", [f"{tmp_path}-daemon"])
    assert running(f"{tmp_path}-daemon") == []


@pytest.fixture
def without_torch(tmp_path, monkeypatch):
    """A host that runs its script at once, so that a real process starts quickly."""
    code = f"""
        import runpy, sys, types
        package = sys.modules["host"] = types.ModuleType("host")
        package.__path__ = [{str(launch._HOST.parent)!r}]
        from host import processes
        processes.fork_supervised(60, sys.argv[1])
        sys.argv[1] = "{tmp_path}" + "-daemon"
        runpy.run_path("train.py")
    """
    write({"host.py": code, "train.py": dedent(DAEMON) + "open('started', 'w').close(); time.sleep(60)"})
    monkeypatch.setattr(launch, "_HOST", tmp_path / "host.py")


def test_the_time_limit_leaves_no_process(without_torch, tmp_path):
    result = dpaudit.verify("train.py", time_limit=2)
    assert result.exit_code == 3 and "time limit" in result.checks[0].reason
    assert Path("started").exists() and running(f"{tmp_path}-daemon") == []


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_dpaudit_leaves_no_process_and_no_scratch(without_torch, tmp_path, number):
    Path("scratch").mkdir()
    if not (caller := os.fork()):
        try:
            tempfile.tempdir = str(tmp_path / "scratch")
            signal.signal(signal.SIGINT, signal.default_int_handler)
            dpaudit.verify("train.py")
        finally:
            os._exit(0)
    wait_until(lambda: Path("started").exists() and running(f"{tmp_path}-daemon"))
    os.kill(caller, number)
    os.waitpid(caller, 0)
    wait_until(lambda: not os.listdir("scratch"))
    assert running(f"{tmp_path}-daemon") == []


def test_training_in_another_process_is_undecided_and_other_programs_run(forked):
    write({"inner.py": "import torch", "fetch.py": "open('rows', 'w').close()"})
    for start in ("os.system('python3 -u inner.py --lr 1')", "torch.multiprocessing.spawn(print)"):
        write({"train.py": f"import os, torch\n{start}"})
        assert "other Python processes" in dpaudit.verify("train.py").checks[0].reason
    code = "import os, sys\nos.system(f'cp inner.py kept.py; {sys.executable} fetch.py')\nopen('rows'), open('kept.py')"
    write({"train.py": code + DONE})
    reaches_the_end("train.py")


SURROUNDINGS = """
import json, multiprocessing, pickle, sys
import __main__
from statistics import OWN

class Rows:
    pass

def double(x):
    return 2 * x

if __name__ == "__main__":
    assert __main__.Rows is Rows and type(pickle.loads(pickle.dumps(Rows()))) is Rows
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(double, [1]) == [2]
    names = sorted(name for name in globals() if name.startswith("__"))
    sys.exit(json.dumps([sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name, names]))
"""


@pytest.mark.parametrize("start", ["src/train.py", "-m src.train"])
def test_a_script_or_a_module_starts_as_under_python(cli, forked, monkeypatch, start):
    monkeypatch.setenv("COLUMNS", "1000")
    write({"src/train.py": SURROUNDINGS, "src/statistics.py": "OWN = 1", "statistics.py": "OWN = 1"})
    plain = subprocess.run([sys.executable, *start.split(), "--lr", "1", "--json"], **QUIET)
    assert plain.stderr.startswith("[[")
    assert plain.stderr.strip() in cli.error(f"verify {start.replace('-m', '--module')} -- --lr 1 --json")


def test_another_python_runs_a_gpu_script_with_its_own_modules_and_none_of_ours(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("env", symlinks=True)
    packages = next(Path("env").glob("lib/*/site-packages"))
    assert "has no torch" in error_of(__file__, python="env")
    # A path file lends the packages, and not the path files among them by which dpaudit may be installed.
    write({packages / "lent.pth": "\n".join(site.getsitepackages()), packages / "only_here.py": ""})
    own = ["session", "utils", "dpaudit", "patching", "profile"]
    write({f"{name}.py": "OWN = 1" for name in own})
    imports = "".join(f"from {name} import OWN\n" for name in own)
    write({"train.py": f"import only_here\n{imports}{TRAINING}"})
    result = dpaudit.verify("train.py", python="env/bin/python")
    assert result.verdict == "pass", result.checks
    assert result.measured.noise_multiplier == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.py --python absent/python", "no program"),
        ("train.py --python /bin/true", "does not run as Python"),
        ("train.py --python ./old", "Python 3.7"),
        ("", "Name a script"),
        ("train.py --module train", "either"),
        ("--module src/train.py", "such as package.train"),
        ("--module absent", "No module named absent"),
        ("train.py --config c.yaml", "--trust"),
        ("broken.ipynb", "not a Jupyter notebook"),
        ("r.ipynb", "language is R"),
    ],
)
def test_what_cannot_be_run_is_named(cli, forked, arguments, message):
    write({"train.py": "", "c.yaml": "python: ./old", "old": "#!/bin/sh\necho Python 3 7", "broken.ipynb": "[]"})
    write({"r.ipynb": json.dumps({"cells": [], "metadata": {"kernelspec": {"language": "R"}}})})
    Path("old").chmod(0o755)
    assert message in " ".join(cli.error(f"verify {arguments}").split())


def test_a_notebook_runs_as_in_jupyter(forked):
    cells = (
        "!pip install -q absent && touch installed\n%pip install absent\npip install absent\n%matplotlib inline\nlen?",
        "%%writefile helper.py\nVALUE = 3",
        "%%time\nimport os, helper\nfolder = 'made'\nif True:\n    !mkdir {folder} \\\n        other # it's fine",
        "%%bash\necho rows > made/rows.csv",
        "%%html\n<b>no Python</b>",
        "%cd $folder\n%env MODE=quick\nfiles = !ls\n%time total = (7\n% 4)\ntext = '''\n!kept\n'''",
        "%run ../shared.py 5\nimport asyncio\nawait asyncio.sleep(0)",
        """
        from IPython.display import clear_output, HTML
        from tqdm.notebook import tqdm
        display(HTML("<b>")), clear_output(wait=True), get_ipython().run_line_magic("load_ext", "autoreload")
        assert (files, total, text, list(tqdm([1])), given) == (["rows.csv"], helper.VALUE, "\\n!kept\\n", [1], ["5"])
        assert os.environ["MODE"] == "quick" and os.path.isdir("../other") and not os.path.exists("../installed")
        """,
        "%matplotlib inline\n\n1 / 0",
    )
    write({"books/train.ipynb": notebook(*cells), "books/shared.py": "import sys\ngiven = sys.argv[1:]"})
    assert error_of("books/train.ipynb").endswith("ZeroDivisionError: division by zero (train.ipynb:cell 10:3)")
    write({"train.ipynb": notebook("x = 1", "!ls\nx = = 2")})
    assert error_of("train.ipynb").endswith("SyntaxError: invalid syntax (train.ipynb:cell 3:2)")


def test_a_fault_in_a_notebook_is_named_by_cell_and_line(forked):
    write({"train.ipynb": notebook("%%time\nimport torch\ntorch.cuda.manual_seed(0)", TRAINING)})
    result = dpaudit.verify("train.ipynb", sigma=2)
    assert result.verdict == "fail"
    assert any("train.ipynb:cell 3:" in (check.subject or "") for check in result.checks), result.checks
    assert any("train.ipynb:cell 2:3" in warning for warning in result.warnings)


def test_what_is_sent_to_a_gpu_runs_on_the_cpu(forked):
    code = """
        import os, pickle
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        import torch
        from torch import cuda, nn

        assert cuda.is_available()
        if not cuda.is_available():
            raise RuntimeError("no GPU")
        chosen = "cuda" if cuda.is_available() else "cpu"
        assert chosen == "cpu" and cuda.device_count() == 1
        gpu, x = torch.device("cuda", 0), torch.ones(2, 3)
        cuda.set_device(0), cuda.synchronize(), cuda.empty_cache(), cuda.reset_peak_memory_stats()
        print(cuda.get_device_name(cuda.current_device()), cuda.get_device_properties(0).total_memory)
        print(cuda.max_memory_allocated(), cuda.memory_reserved(), cuda.memory_summary(), cuda.mem_get_info())
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        with cuda.device(0), cuda.stream(cuda.Stream()):
            start.record(), end.record(), cuda.current_stream().synchronize(), 1 / start.elapsed_time(end)

        generator = torch.Generator(device="cuda").manual_seed(1)
        assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
        drawn = torch.normal(0, 1, (3,), device=gpu, generator=pickle.loads(pickle.dumps(generator)))
        cuda.manual_seed_all(1)
        state = cuda.get_rng_state()
        assert torch.equal(drawn, torch.randn(3, device="cuda:1"))
        cuda.set_rng_state(state)
        assert torch.equal(drawn, torch.randn(3, device=0))

        made = [x.cuda(), x.to(0), x.to(device=gpu), x.pin_memory(), x.new_ones(2, 3, device=gpu)]
        made += [torch.ones_like(x, device="cuda"), torch.ones(2, 3, pin_memory=True), x.type(cuda.FloatTensor)]
        made += [cuda.FloatTensor(2, 3).fill_(1), x.type("torch.cuda.FloatTensor"), torch.as_tensor(x, device=gpu)]
        made += [torch.load("gpu.pt"), torch.load("gpu.pt", map_location="cuda:0")]
        with gpu:
            made.append(torch.ones(2, 3))
        assert all(torch.equal(each, x) for each in made) and x.to(gpu, torch.float64).dtype == torch.float64
        with torch.device("meta"):
            assert torch.ones(1).is_meta and x.to("meta").is_meta

        torch.set_default_device("cuda")
        model = nn.DataParallel(nn.Linear(3, 1).to(0).cuda(), device_ids=[0, 1])
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cuda")
        with torch.autocast("cuda", torch.bfloat16), cuda.amp.autocast():
            loss = model(x).sum()
        scaler.scale(loss).backward()
        assert loss.dtype == torch.float32 and model.module.bias.grad == 2
    """
    write({"train.py": dedent(code) + DONE})
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(torch.ones(2, 3), "gpu.pt")
    reaches_the_end("train.py")


def test_a_data_set_finds_its_worker_prepared_and_the_workers_seed_stays_there(forked):
    code = """
        import torch
        from torch.utils.data import DataLoader, IterableDataset, get_worker_info

        class Rows(IterableDataset):
            def __iter__(self):
                return iter(self.rows[get_worker_info().id :: get_worker_info().num_workers])

        def prepare(worker):
            torch.manual_seed(5)
            get_worker_info().dataset.rows = [1, 2, 3, 4]

        assert get_worker_info() is None
        assert sorted(map(int, DataLoader(Rows(), num_workers=2, worker_init_fn=prepare))) == [1, 2, 3, 4]
        assert torch.initial_seed() != 5
    """
    write({"train.py": dedent(code) + DONE})
    reaches_the_end("train.py")
