"""Chunks, waits and graphs, on the CPU with a GPU's settings. The oracle is the CPU's own step, or autograd."""

import random
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dpaudit.engine import graphs, transfers
from dpaudit.engine.check import ENGINES
from dpaudit.engine.chunks import split_by_length, split_fixed
from dpaudit.errors import DivergedError, InputError
from dpaudit.training.mechanisms.base import rows_by_user
from tests.engine.test_loop import DATA, TEXTS, Bag, by_name, loop_of, network, padded, squared_error, weights_of
from tests.helpers import make_loop

pytestmark = pytest.mark.filterwarnings("ignore:The GPU's noise kernel", "ignore:A CUDA graph")
aten = torch.ops.aten
SAMPLED = {"steps": 12, "batch_size": 20, "chunk_size": 8, "seed": 0, "lr": 0.1}


class NoWaiting(TorchDispatchMode):
    """Fails on the operations for which a host would wait for its GPU. It keeps the others, with their results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func in (aten.index.Tensor, aten.index_put_.default):
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        if waits:
            raise RuntimeError(f"{func} waits for the device")
        result = func(*args, **(kwargs or {}))
        # A later operation may change a tensor's shape in place, so each is kept as it is now.
        self.calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result


def capture_on_cpu(work, device):
    """As a CUDA graph, a replay runs the same operations on the same memory, and none of the Python around them."""
    with NoWaiting() as recorded:
        result = work()

    @torch.no_grad()
    def replay():
        for func, args, kwargs, outputs in recorded.calls:
            if func.is_view or torch.Tag.inplace_view in func.tags:
                continue
            for static, fresh in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(static, torch.Tensor) and static.data_ptr() != fresh.data_ptr():
                    static.data.copy_(fresh)

    return replay, result


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Call it to switch. The noise stays the host's, so that runs can be compared."""

    def switch():
        monkeypatch.setattr(transfers, "has_queue", lambda device: True)
        monkeypatch.setattr(graphs, "capture", capture_on_cpu)
        monkeypatch.setitem(sys.modules, "dpaudit.engine.noise_kernel", None)

    return switch


def same_on_both(as_on_a_gpu, train):
    """`train` makes and runs a loop. Returns the replayer of the one with a GPU's settings."""
    on_cpu = train()
    as_on_a_gpu()
    on_gpu = train()
    torch.testing.assert_close(weights_of(on_gpu.problem.model), weights_of(on_cpu.problem.model))
    assert on_gpu.bench.clipping.state == pytest.approx(on_cpu.bench.clipping.state)
    return on_gpu.bench.replayer


def finished(loop):
    list(loop)
    return loop


@pytest.mark.parametrize(("chunk", "limit", "size"), [(2048, 557, 560), (512, 557, 280), (32, 1088, 32), (1, 3, 1)])
def test_fixed_chunks_have_one_size_and_never_cut_a_batch_short(chunk, limit, size):
    for records in (0, 1, size, limit, 3 * limit + 1):
        chunks = list(split_fixed(np.arange(records), chunk, limit))
        assert all(len(part) == size and set(part) == set(part[: size - padding]) for part, padding in chunks)
        assert [index for part, padding in chunks for index in part[: size - padding]] == list(range(records))


def test_chunks_of_like_length_keep_to_their_tokens_and_leave_the_sum_alone():
    tokens = np.random.default_rng(0).geometric(0.05, 2000).clip(max=128)
    chunks = [part for part, _ in split_by_length(np.arange(0, 2000, 2), 8, tokens / 128)]
    assert sorted(np.concatenate(chunks)) == list(range(0, 2000, 2))
    padded_tokens = [len(part) * tokens[part].max() for part in chunks]
    assert max(padded_tokens) <= 8 * 128 and sum(padded_tokens) < 1.2 * tokens[::2].sum()

    roomy = [part for part, _ in split_by_length(np.arange(2000), 512, tokens / 128)]
    assert len(roomy) < 8 and sum(len(part) * tokens[part].max() for part in roomy) < 1.6 * tokens.sum()

    class Measured(list):
        lengths = tuple(len(each["ids"]) for each in TEXTS)

    def train(data):
        return finished(loop_of(Bag(), data, by_name, collate=padded, **SAMPLED | {"chunk_size": 3}))

    unsorted, by_length = train(TEXTS), train(Measured(TEXTS))
    assert [len(part) for part, _ in by_length.bench.chunks(np.arange(14))] == [3, 3, 5, 3]
    torch.testing.assert_close(weights_of(by_length.problem.model), weights_of(unsorted.problem.model))
    Measured.lengths = (1, 2)
    with pytest.raises(InputError, match="for each record"):
        train(Measured(TEXTS))


class RunsOut(TorchDispatchMode):
    """Runs out of memory at one operation."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.operations = at, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or func is aten.zero_.default):
            self.operations += 1
            if self.operations == self.at:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("options", [*({"engine": name} for name in ENGINES), {"simulate_users": 500}], ids=str)
def test_wherever_memory_runs_out_each_record_is_added_and_counted_once(options, warned):
    loop = make_loop(arch="mlp", width=4, clipping="global-adapt", **options)
    sampled = rows_by_user(loop.problem.dataset.rows)[:4] if "simulate_users" in options else np.arange(6)
    loop.bench.clipping.state = {"z": 0.3}
    loop.bench.chunk = 4
    loop.sum_gradients(sampled)
    with RunsOut() as whole:
        loop.sum_gradients(sampled)
    expected, count = loop.gradient.clone(), loop.bench.clipping.count.item()
    assert count > 0 and "memory" not in warned()
    for at in np.linspace(1, whole.operations, 25).astype(int):
        loop.bench.chunk = 4
        with RunsOut(at):
            loop.sum_gradients(sampled)
        torch.testing.assert_close(loop.gradient, expected)
        assert (loop.bench.chunk, loop.bench.clipping.count) == (2, count)
    assert "at most 2 record" in warned()


def test_a_chunk_is_halved_when_memory_runs_out_inside_a_users_network(warned):
    def run_out(layer, inputs):
        if len(inputs[0]) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory")

    Path("own.py").write_text("from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))")
    loop = make_loop(arch="own.py:make", chunk_size=16)
    with list(loop.problem.model.modules())[-1].register_forward_pre_hook(run_out):
        loop.sum_gradients(np.arange(16))
    assert "at most 8 record" in warned()


def test_a_graph_makes_way_for_smaller_chunks_and_one_record_that_does_not_fit_is_an_error(as_on_a_gpu):
    def train():
        loop = loop_of(network(), **SAMPLED)
        for step in range(12):
            with RunsOut(5) if step == 4 and loop.bench.replayer else nullcontext():
                loop.step()
        return loop

    assert same_on_both(as_on_a_gpu, train)._graph.inputs[0].shape == (4, 4)
    loop = loop_of(network(), chunk_size=1)
    with pytest.raises(torch.OutOfMemoryError), RunsOut(20):
        loop.step()
    assert not loop.gradient.any()


@pytest.mark.parametrize(
    "options",
    [{}, {"clipping": "global-adapt", "optimizer": "adam"}, {"arch": "cnn", "augment": 2}, {"simulate_users": 100}],
    ids=str,
)
def test_no_step_waits_for_the_device(as_on_a_gpu, options):
    as_on_a_gpu()
    loop = make_loop(steps=21, batch_size=16, **options)
    if loop.bench.replayer:
        loop.bench.replayer.refusal = "The eager path is tested here."
    with NoWaiting():
        assert len(list(loop)) == 21


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_nor_does_a_step_of_a_callers_guarded_model(as_on_a_gpu, precision):
    as_on_a_gpu()
    loop = loop_of(Bag(), TEXTS, by_name, collate=padded, precision=precision, **SAMPLED | {"chunk_size": 2})
    with NoWaiting():
        for _ in range(3):
            loop.step()


def test_divergence_is_found_one_check_late_and_always_at_the_end(as_on_a_gpu):
    as_on_a_gpu()
    for steps, found_at in ((50, 20), (15, 15)):
        with pytest.raises(DivergedError, match=f"step {found_at}:"):
            list(loop_of(network(), lr=1e15, steps=steps))


@pytest.mark.parametrize(
    "options",
    [{"clipping": "global-adapt"}, {"clipping": "automatic"}, {"freeze": 0.5}, {"arch": "cnn", "width": None}],
    ids=str,
)
def test_replays_follow_the_records_the_padding_the_clipping_and_the_masks(as_on_a_gpu, options):
    options = {"arch": "mlp", "width": 8, "steps": 16, "batch_size": 20, "chunk_size": 16} | options
    replayer = same_on_both(as_on_a_gpu, lambda: finished(make_loop(**options)))
    assert not replayer.refusal and replayer.replays > 4


def test_dropout_differs_between_replays(as_on_a_gpu):
    as_on_a_gpu()
    loop, sums = loop_of(nn.Sequential(nn.Dropout(0.5), network())), []
    for _ in range(6):
        loop.sum_gradients(np.arange(40))
        sums.append(tuple(loop.gradient.tolist()))
    assert loop.bench.replayer.replays == 4 and len(set(sums)) == 6


SCHEDULE = {"weight": 1.0}


@pytest.mark.parametrize("changed", ["closure", "global", "attribute", "weights", "always"])
def test_what_the_caller_changes_between_steps_is_not_baked_in(as_on_a_gpu, monkeypatch, changed):
    def train():
        model, shift = nn.Sequential(network(), nn.LeakyReLU(0.5)), 0.0
        monkeypatch.setitem(SCHEDULE, "weight", 1.0)

        def loss(model, batch):
            return SCHEDULE["weight"] * squared_error(model, (batch[0], batch[1] + shift))

        loop = loop_of(model, loss=loss, clip=50, **SAMPLED | {"lr": 0.01})
        for step in loop:
            if changed == "always" or (step, changed) == (5, "closure"):
                shift += 1
            elif (step, changed) == (5, "global"):
                SCHEDULE["weight"] = 0.1
            elif (step, changed) == (5, "attribute"):
                model[1].negative_slope = 0.1
            elif (step, changed) == (5, "weights"):
                model[0][0].weight.data = model[0][0].weight.data / 2
        return loop

    assert bool(same_on_both(as_on_a_gpu, train).replays) == (changed != "always")


def test_what_cannot_be_captured_runs_eagerly(as_on_a_gpu, warned):
    def branching(model, batch):
        return squared_error(model, batch) if batch[0].isfinite().all() else None

    def drawing(model, batch):
        return squared_error(model, batch) + (random.random() if len(batch[0]) == 8 else 0)  # Unseen by the check.

    assert "waits" in same_on_both(as_on_a_gpu, lambda: finished(loop_of(network(), loss=branching, **SAMPLED))).refusal
    loop = loop_of(network(), loss=drawing, **SAMPLED)
    assert "random numbers" in finished(loop).bench.replayer.refusal
    assert "CUDA graph" not in warned()


def test_chunks_whose_shapes_vary_run_eagerly(as_on_a_gpu):
    options = SAMPLED | {"collate": padded, "chunk_size": 2}
    assert not same_on_both(as_on_a_gpu, lambda: finished(loop_of(Bag(), TEXTS, by_name, **options))).replays


def test_a_graph_that_differs_is_dropped_with_a_warning(as_on_a_gpu, monkeypatch, warned):
    expected = finished(loop_of(network(), **SAMPLED))
    as_on_a_gpu()
    monkeypatch.setattr(graphs, "capture", lambda work, device: (lambda: None, work()))
    loop = finished(loop_of(network(), **SAMPLED))
    torch.testing.assert_close(weights_of(loop.problem.model), weights_of(expected.problem.model))
    assert "CUDA graph" in warned() and not loop.bench.replayer.replays


def test_a_graph_holds_the_cached_memory_that_it_uses(as_on_a_gpu):
    as_on_a_gpu()
    scale = torch.ones(40)
    loop = loop_of(network(), DATA, lambda model, batch: squared_error(model, batch) * scale[0], steps=9)
    for _ in range(4):
        loop.step()
    assert scale.data_ptr() in [each.data_ptr() for each in loop.bench.replayer._graph.storages]
