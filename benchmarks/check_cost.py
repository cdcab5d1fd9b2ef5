"""Trains real models three times: unwatched, under `watch`, and under `watch(compare=True)`.

    python benchmarks/check_cost.py lora resnet
    torchrun --nproc-per-node 2 benchmarks/check_cost.py ddp fsdp

For each it prints a line of JSON: the times, the findings, and how far the losses moved.
`lora` needs peft, and `resnet` torchvision.
"""

import json
import os
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import safeops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
Tick = Callable[[float], None]  # called with the loss, at the end of each step


def language_model(options: Namespace) -> Any:
    layers = {"num_hidden_layers": options.layers}
    if options.model is not None:
        kind = transformers.AutoModelForCausalLM
        return kind.from_pretrained(options.model, dtype=torch.float32, **layers).to(DEVICE)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2, **layers)).to(DEVICE)


def tokens(options: Namespace, count: int) -> Tensor:
    return torch.randint(SMOLLM2["vocab_size"], (count, options.length))


def lora(options: Namespace, tick: Tick) -> None:
    """Trainer, with LoRA, its dropout, gradient checkpointing and bfloat16 autocast."""
    import peft

    class Logger(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            if "loss" in logs:
                tick(logs["loss"])

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)
    model = peft.get_peft_model(language_model(options), adapter)
    rows = [{"input_ids": x, "labels": x} for x in tokens(options, options.batch * options.steps)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            max_steps=options.steps,
            learning_rate=1e-3,
            bf16=True,
            use_cpu=DEVICE == "cpu",
            gradient_checkpointing=True,
            torch_compile=True,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Logger()])
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()


def train(model: nn.Module, loss_of: Callable[[], Tensor], options: Namespace, tick: Tick) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for _ in range(options.steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        tick(loss.item())


def sharded(options: Namespace, tick: Tick, *, fsdp: bool) -> None:
    model = language_model(options)
    if fsdp:
        for layer in [*model.model.layers, model]:
            if layer is not model:
                layer.compile()
            fully_shard(layer, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    else:
        model = torch.compile(nn.parallel.DistributedDataParallel(model))

    def loss_of() -> Any:
        ids = tokens(options, options.batch).to(DEVICE)
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    train(model, loss_of, options, tick)


def resnet(options: Namespace, tick: Tick) -> None:
    import torchvision

    model = torchvision.models.resnet18().to(DEVICE)
    compiled = torch.compile(model, mode="reduce-overhead")

    def loss_of() -> Tensor:
        images = torch.randn(4 * options.batch, 3, options.pixels, options.pixels, device=DEVICE)
        return F.cross_entropy(compiled(images), torch.randint(1000, images.shape[:1]).to(DEVICE))

    train(model, loss_of, options, tick)


JOBS: dict[str, Callable[[Namespace, Tick], None]] = {
    "lora": lora,
    "ddp": partial(sharded, fsdp=False),
    "fsdp": partial(sharded, fsdp=True),
    "resnet": resnet,
}


def measure(job: str, options: Namespace, compare: bool | None) -> dict[str, Any]:
    losses, times = [], [time.perf_counter()]

    def tick(loss: float) -> None:
        losses.append(loss)
        times.append(time.perf_counter())

    torch.compiler.reset()
    torch.manual_seed(int(os.environ.get("RANK", "0")) * (job == "ddp"))
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with nullcontext() if compare is None else safeops.watch(compare) as report:
        JOBS[job](options, tick)
    first, *later = (end - start for start, end in pairwise(times))
    return {
        "first_s": round(first, 1),
        "step_ms": round(1000 * statistics.median(later[2:]), 1),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2) if DEVICE == "cuda" else None,
        "losses": losses,
        "report": None if report is None else str(report),
    }


def main() -> None:
    parser = ArgumentParser(description="What watch costs in training, and what it finds.")
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--model", help="a checkpoint; by default SmolLM2-135M's shape, at random")
    for name, default in {
        "layers": 30,
        "batch": 8,
        "length": 512,
        "pixels": 224,
        "steps": 8,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if "RANK" in os.environ:
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group()
    for job in options.jobs:
        ways = {"unwatched": None, "watch": False, "compare": True}
        runs = {name: measure(job, options, compare) for name, compare in ways.items()}
        expected = torch.tensor(runs["unwatched"]["losses"])
        for run in runs.values():
            run["loss_change"] = (torch.tensor(run.pop("losses")) - expected).abs().max().item()
        print(json.dumps({"job": job, **runs}), flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
