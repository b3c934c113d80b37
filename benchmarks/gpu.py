"""Throughput and peak memory of a private step on transformers, beside a plain step, Opacus and fastDP.

    python benchmarks/gpu.py [--models bert gpt2 vit] [--device cuda] [--tiny]

The models have random weights, so nothing is downloaded. A step takes a batch of fixed size from the host's memory
through AdamW. The plain step and both peers get their best of three chunk sizes, and Opacus its best mode. Everyone
runs under bfloat16 autocast on a GPU, although Opacus's bound does not hold there. Only dpaudit's noise is secure.
fastDP runs if it is installed, from its repository. `--tiny` shrinks the models, to try the script on a CPU.
"""

import argparse
import contextlib
import copy
import functools
import gc
import io
import statistics
import time
import warnings

import opacus
import peft
import torch
import transformers
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import dpaudit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", default=["bert", "gpt2", "vit"])
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--tiny", action="store_true")
arguments = parser.parse_args()
DEVICE = torch.device(arguments.device)
ON_GPU = DEVICE.type == "cuda"
BATCH, TOKENS, PIXELS = (32, 16, 32) if arguments.tiny else (512, 128, 224)
CHUNKS = (BATCH // 8, BATCH // 4, BATCH // 2)
LORA_LAYERS = {"bert": ["query", "value"], "gpt2": ["c_attn"], "vit": r".*\.(query|value|q_proj|v_proj)"}


@functools.cache
def base_model(name):
    torch.manual_seed(0)
    small = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2} if arguments.tiny else {}
    with DEVICE:
        if name == "gpt2":
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **small)).cpu()
        if name == "bert":
            return transformers.BertForSequenceClassification(transformers.BertConfig(**small)).cpu()
        return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=PIXELS, **small)).cpu()


@functools.cache
def records_for(name):
    """In pinned memory, as a DataLoader's workers would leave them."""
    x = torch.randn(BATCH, 3, PIXELS, PIXELS) if name == "vit" else torch.randint(30_000, (BATCH, TOKENS))
    y = x if name == "gpt2" else torch.randint(2, (BATCH,))
    return TensorDataset(*(each.pin_memory() if ON_GPU else each for each in (x, y)))


def build(name, lora):
    model = copy.deepcopy(base_model(name))
    if lora:
        head = None if name == "gpt2" else ["classifier"]
        config = peft.LoraConfig(r=8, target_modules=LORA_LAYERS[name], modules_to_save=head)
        model = peft.get_peft_model(model, config)
    model = model.to(DEVICE).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    return model, optimizer, records_for(name)


def logits_of(model, x):
    if x.is_floating_point():
        return model(pixel_values=x).logits
    # The peers need each record to have its own positions.
    positions = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
    types = {"token_type_ids": torch.zeros_like(x)} if "Bert" in str(type(_base_of(model))) else {}
    return model(input_ids=x, position_ids=positions, **types).logits


def _base_of(model):
    return next(each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))


def losses_of(logits, y):
    if y.ndim == 1:
        return functional.cross_entropy(logits.float(), y, reduction="none")
    following = functional.pad(y[:, 1:], (0, 1), value=-100)
    return functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none").view_as(y).mean(1)


class RecordLoss(torch.nn.Module):
    """As Opacus's ghost mode wants a loss."""

    reduction = "mean"

    def forward(self, logits, y):
        losses = losses_of(logits, y)
        return losses if self.reduction == "none" else losses.mean()


def chunks_of(dataset, size):
    for x, y in zip(*(each.split(size) for each in dataset.tensors), strict=True):
        yield x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)


def autocast():
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)


def accumulating(model, optimizer, dataset, chunk):
    def step():
        optimizer.zero_grad()
        for x, y in chunks_of(dataset, chunk):
            with autocast():
                loss = losses_of(logits_of(model, x), y).mean()
            loss.backward()
        optimizer.step()

    return step


def plain(name, lora, chunk):
    return accumulating(*build(name, lora), chunk)


def ours(name, lora, chunk):
    def loss(model, batch):
        return losses_of(logits_of(model, batch[0]), batch[1])

    options = {"sigma": 1, "steps": 1000, "batch_size": BATCH, "records": BATCH, "chunk_size": chunk}
    return dpaudit.PrivateLoop(*build(name, lora), loss, engine="fast", **options).step


def with_opacus(mode, name, lora, chunk):
    model, optimizer, dataset = build(name, lora)
    model, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=RecordLoss(),
        data_loader=DataLoader(dataset, BATCH),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else RecordLoss()

    def step():
        for index, (x, y) in enumerate(chunks_of(dataset, chunk), 1):
            optimizer.signal_skip_step(index * chunk < BATCH)  # What BatchMemoryManager does.
            optimizer.zero_grad()
            with autocast():
                loss = criterion(logits_of(model, x), y)
            loss.backward()
            optimizer.step()

    return step


def with_fastdp(name, lora, chunk):
    import fastDP

    fastDP.transformers_support.forward_swapper = lambda module: None  # It is for an older transformers.
    model, optimizer, dataset = build(name, lora)
    # Told which weights come first, it skips the ordinary gradients of the others.
    first = {"bert": ["_embeddings"], "gpt2": ["wte", "wpe"], "vit": ["patch_embeddings.projection.bias"]}[name]
    if lora:
        first = [key for key, _ in model.named_parameters() if ".0." in key and "lora_A" in key]
    options = {"batch_size": BATCH, "sample_size": 100 * BATCH, "epochs": 1, "noise_multiplier": 1.0}
    fastDP.PrivacyEngine(model, clipping_fn="Abadi", origin_params=first, **options).attach(optimizer)
    step = accumulating(model, optimizer, dataset, chunk)
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)(step)  # Its backward hooks need it too.


def measured(make):
    """Records a second as the median of five steps, and peak GB on a GPU. The first steps warm up."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with contextlib.redirect_stdout(io.StringIO()):
        step = make()
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        step()
        if ON_GPU:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return BATCH / statistics.median(seconds[3:]), torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0.0


def at_each_chunk(title, make, name, lora):
    found, problem = {}, ""
    for chunk in CHUNKS:
        try:
            found[chunk] = measured(functools.partial(make, name, lora, chunk))
        except Exception as error:  # A peer may refuse the model, or run out of memory.
            problem = f"{type(error).__name__}: {str(error)[:80]}"
    if not found:
        print(f"  {title} did not run. {problem}")
    return found


def main():
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name(DEVICE) if ON_GPU else "CPU, float32", f"torch {torch.__version__}")
    ways = {f"Opacus {mode}": functools.partial(with_opacus, mode) for mode in ("hooks", "ghost")}
    for name in arguments.models:
        for lora in (False, True):
            print(f"{name}{', LoRA' * lora}", flush=True)
            plains = at_each_chunk("plain", plain, name, lora)
            fastest = max(plains.values())[0]
            for title, make in {"dpaudit": ours, **ways, "fastDP": with_fastdp}.items():
                if found := at_each_chunk(title, make, name, lora):
                    chunk = max(found, key=found.get)
                    speed, memory = found[chunk]
                    held = f", in {memory / plains[chunk][1]:.2f}× its memory" if ON_GPU and chunk in plains else ""
                    print(f"  {title}: {speed / fastest:.2f} of the plain {fastest:,.0f} records a second{held}")


if __name__ == "__main__":
    main()
