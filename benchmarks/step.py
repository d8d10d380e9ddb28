"""A training step, and embedding, on ready tensors: our network beside the same in stock torch."""

import argparse
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

from stabgap.nets.inference import for_inference
from stabgap.nets.net import Net
from stabgap.resolve.runs import resolve_one
from stabgap.runtime import keep_freed_memory, precision_of
from textbook import Tuned, stock_backbone
from workload import BATCH, WORKLOADS, hardware, racing, seconds, show

CPU = torch.device("cpu")
CLASSES = 100
CONTENDERS = ("stabgap", "stabgap, stock layers", "stock", "stock, tuned")
KINDS = {"conv": "convolutions", "mm": "matrix products", "batch_norm": "BatchNorm"}


@cache
def passes(who, name):
    """Return a contender's `step` and `embed`, which have both run once."""
    work = WORKLOADS[name]
    spec = resolve_one({"data": "cifar100", "model": work.model})
    precision = precision_of(spec, CPU)
    x, y = torch.randn(BATCH, 3, work.size, work.size), torch.randint(CLASSES, (BATCH,))
    if who.startswith("stabgap"):
        keep_freed_memory()
        model = Net(spec.model, 3, x.shape[2:], CPU, precision=precision, speedups=who == "stabgap")
        width, inference = model.head.dim, partial(for_inference, model)
        x = x.contiguous(memory_format=torch.channels_last)

        def features():
            return model.embed(x)[0]
    else:
        model, width = stock_backbone(work)
        model, inference = model if who == "stock" else Tuned(model, precision), nullcontext
        features = partial(model, x)
    head = nn.Linear(width, CLASSES)
    optimiser = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.001)

    def step():
        model.train()
        F.cross_entropy(head(features()), y).backward()
        optimiser.step()
        optimiser.zero_grad()

    def embed(batches):
        model.eval()
        with torch.no_grad(), inference():
            for _ in range(batches):
                features()

    step()
    embed(1)
    return step, embed


def time_step(who, name):
    return seconds(passes(who, name)[0])


def time_embedding(who, name, batches):
    return seconds(passes(who, name)[1], batches)


def shares(action):
    with torch.profiler.profile() as profile:
        action()
    spent = Counter()
    for event in profile.key_averages():
        kind = next((kind for word, kind in KINDS.items() if word in event.key), "the rest")
        spent[kind] += event.self_cpu_time_total
    return ", ".join(f"{kind} {time / spent.total():.0%}" for kind, time in spent.most_common())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=4, help="that are embedded in a round")
    parser.add_argument("--profile", action="store_true", help="also say where our time goes")
    options = parser.parse_args()
    print(hardware(), flush=True)
    with racing(options.rounds) as race:
        for name in options.workloads:
            steps = {who: partial(time_step, who, name) for who in CONTENDERS}
            show(f"{name}, a step on {BATCH} images", race(steps))
            embedding = {w: partial(time_embedding, w, name, options.batches) for w in CONTENDERS}
            show(f"{name}, embedding {options.batches * BATCH} images", race(embedding))
            if options.profile:
                step, embed = passes("stabgap", name)
                print(f"A step: {shares(step)}. Embedding: {shares(partial(embed, 1))}.")


if __name__ == "__main__":
    main()
