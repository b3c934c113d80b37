"""What only a real CUDA GPU can show. The oracles are the CPU, autograd on one record and the cipher's library."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from dpaudit.engine import noise, pieces
from dpaudit.engine.check import choose_engine
from dpaudit.engine.precision import in_precision
from tests.engine import test_layers as layers
from tests.engine import test_rounding as rounding
from tests.engine.test_loop import loop_of, network, weights_of
from tests.engine.test_noise import KEY, expected_normals

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU"),
    # No fallback may hide a fault here.
    pytest.mark.filterwarnings("error:The GPU's noise kernel", "error:A CUDA graph", "error:.*trained in float32"),
]


def on_gpu(batch):
    return {name: each.cuda() for name, each in batch.items()}


def test_the_compiled_kernel_adds_the_ciphers_stream():
    total, size = torch.zeros(1_000_100, device="cuda"), 1_000_003
    noise.add_keyed_noise(total[:size], KEY, 0.5)
    np.testing.assert_allclose(total[:size].cpu(), 0.5 * expected_normals(KEY, size), rtol=0, atol=2e-4)
    assert not total[size:].any()


def test_every_step_gets_fresh_noise_of_the_stated_size_also_once_it_is_replayed():
    model = nn.Sequential(nn.Linear(4, 50_000), nn.Linear(50_000, 2)).cuda()
    loop = loop_of(model, loss=lambda model, batch: 0 * model(batch[0]).sum(1), sigma=2, clip=3, steps=8)
    weights = torch.stack([weights_of(model), *(weights_of(model) for _ in loop)])
    draws = (weights.diff(dim=0) * 40 / (2 * 3)).cpu().numpy()
    assert loop.bench.replayer.replays
    assert min(stats.kstest(each, "norm").pvalue for each in draws) > 1e-5
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 0.01


@pytest.mark.parametrize("name", rounding.LAYERS)
def test_a_record_that_cancels_moves_the_sum_by_at_most_the_bound(name):
    torch.manual_seed(0)
    make, positions, _ = rounding.LAYERS[name]
    model = make().cuda()
    for size in (1, 1e2, 1e3, 1e6):
        move = rounding.summed(model, on_gpu(rounding.cancelling(positions, size)))
        assert move.double().norm() <= rounding.BOUND * (1 + 1e-5)


@pytest.mark.parametrize(("positions", "width"), [(2, 768), (128, 768), (197, 3072), (1024, 4096)])
def test_the_bound_holds_at_the_sizes_of_real_layers(positions, width, monkeypatch):
    """Tensor cores cut their sums short, where a CPU rounds them."""
    torch.manual_seed(0)
    monkeypatch.setattr(rounding, "WIDTH", width)
    model = nn.Linear(width, width).cuda()
    alike = {name: torch.rand(1, 1, width).expand(1, positions, width) for name in "xg"}
    cancelling = [rounding.cancelling(positions // 2 * 2, size) for size in (1, 1e3, 1e6)]
    for record in (alike, *cancelling):
        assert rounding.summed(model, on_gpu(record)).double().norm() <= rounding.BOUND
    record = on_gpu(rounding.ordinary(1, positions))
    move, exact = rounding.summed(model, record), rounding.summed(model, record, precision="float32")
    assert 0.99 - positions**0.5 * pieces.ROUNDING <= move.double().norm() / rounding.BOUND <= 1
    assert functional.cosine_similarity(move, exact, 0) > 0.999


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "lora"), [(name, False) for name in layers.MODELS] + [(name, True) for name in layers.WITH_LORA]
)
def test_usual_models_equal_autograd_on_one_record(name, lora, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    make, loss = layers.MODELS[name]
    model = layers.without_dropout(layers.with_lora(make()) if lora else make()).cuda()
    images = {"x": torch.randn(4, 3, 8, 8), "y": torch.arange(4) % 2}
    batch = on_gpu(images if loss is layers.image_loss else layers.texts())
    assert choose_engine("fast", model, loss, batch) == "fast"
    exact = functional.normalize(layers.one_by_one(model, loss, batch)).sum(0)
    assert (layers.clipped(model, loss, batch)[1] - exact).norm() < 1e-3
    _, rounded = layers.clipped(model, in_precision(loss, "bfloat16"), batch)
    assert functional.cosine_similarity(rounded, exact, 0) > 0.98


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_replayed_steps_equal_the_cpus_and_never_wait(precision):
    options = {"steps": 12, "batch_size": 20, "chunk_size": 8, "precision": precision}
    on_cpu, replayed = loop_of(network(), **options), loop_of(network().cuda(), **options)
    rng = np.random.default_rng(0)
    for step in range(8):
        sampled = np.flatnonzero(rng.random(40) < 0.5)
        on_cpu.sum_gradients(sampled)
        torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
        try:
            replayed.sum_gradients(sampled)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        tolerance = 1e-5 if precision == "float32" else 0.05
        torch.testing.assert_close(replayed.gradient.cpu(), on_cpu.gradient, rtol=tolerance, atol=tolerance)
    assert replayed.bench.replayer.replays > 8
    torch.cuda.set_sync_debug_mode("error")
    try:
        replayed.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_dropout_differs_between_replays():
    loop, sums = loop_of(nn.Sequential(nn.Dropout(0.5), network()).cuda()), set()
    for _ in range(6):
        loop.sum_gradients(np.arange(40))
        sums.add(tuple(loop.gradient.tolist()))
    assert loop.bench.replayer.replays == 4 and len(sums) == 6


def test_a_model_that_waits_for_the_gpu_trains_without_a_graph():
    def branching(model, batch):
        return model(batch[0]).square().sum(1) if batch[0].isfinite().all() else None

    model = nn.Sequential(nn.Dropout(0.5), network()).cuda()
    loop = loop_of(model, loss=branching, steps=6, lr=0.01)
    assert len(list(loop)) == 6 and loop.bench.replayer.refusal
    assert weights_of(model).isfinite().all() and torch.rand(3, device="cuda").isfinite().all()


@pytest.mark.filterwarnings("ignore:The device ran out of memory")
def test_a_chunk_that_does_not_fit_is_halved_with_the_same_sum():
    def loss(model, batch):
        return model(batch[0][:, None].expand(-1, 512, -1)).square().mean((1, 2))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 2)).cuda()
    options = {"dataset": TensorDataset(torch.randn(256, 4)), "loss": loss, "batch_size": 256, "records": 256}
    small, large = (loop_of(copy.deepcopy(model), chunk_size=size, steps=9, **options) for size in (8, 256))
    small.sum_gradients(np.arange(256))
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        for _ in range(6):
            large.sum_gradients(np.arange(256))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert large.bench.chunk < 256
    torch.testing.assert_close(large.gradient, small.gradient, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", ["", "--task regression --label income", "--user age --epsilon 30"])
def test_a_model_that_a_gpu_trained_scores_alike_on_a_cpu(cli, people, options):
    label = "" if "--label" in options else "--label paid"
    trained = cli.json(f"train --data people.csv {label} --epsilon 8 {options} --device cuda --seed 0 --out model.pt")
    scored = cli.json("disparity model.pt --device cpu")
    for name in {"accuracy", "rmse"} & set(trained["overall"]):
        assert scored["overall"][name] == pytest.approx(trained["overall"][name], rel=1e-4)
