"""One training step on ready tensors: our network against the same one in stock torch."""

import argparse
from collections import Counter
from statistics import median

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from stabgap.nets.net import Net
from stabgap.resolve.runs import resolve_one
from stabgap.runtime import keep_freed_memory
from stabgap.spec.parse import parse_value
from workload import hardware, seconds

KINDS = {"conv": "convolutions", "mm": "matrix products", "batch_norm": "BatchNorm"}


def stepper(model, batch, *, stock=False, compiled=False):
    config = resolve_one({"data": "cifar100", "model": parse_value(model)}).model
    net = Net(config, 3, (32, 32), torch.device("cpu"), speedups=not stock)
    net.head.grow(100, net.device)
    layout = torch.contiguous_format if stock else torch.channels_last
    x, y = torch.randn(batch, 3, 32, 32).to(memory_format=layout), torch.randint(100, (batch,))
    net.to(memory_format=layout)
    optimiser = torch.optim.SGD(net.parameters(), 0.001, foreach=not stock)
    embed = torch.compile(net.embed, dynamic=False) if compiled else net.embed

    def step():
        F.cross_entropy(net.head(embed(x)[0]), y).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def shares(step):
    with torch.profiler.profile() as profile:
        step()
    spent = Counter()
    for event in profile.key_averages():
        kind = next((kind for word, kind in KINDS.items() if word in event.key), "the rest")
        spent[kind] += event.self_cpu_time_total
    return ", ".join(f"{kind} {time / spent.total():.0%}" for kind, time in spent.most_common())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet32", help="as in a spec")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--compile", action="store_true", help="also with training.compile")
    options = parser.parse_args()
    keep_freed_memory()
    work = options.model, options.batch
    steps = {"stock": stepper(*work, stock=True), "stabgap": stepper(*work)}
    steps |= {"compiled": stepper(*work, compiled=True)} if options.compile else {}
    square = torch.randn(2048, 2048)
    actions = steps | {"product": lambda: square @ square}
    _, *rounds = (
        {name: seconds(action) for name, action in actions.items()}
        for _ in range(1 + options.rounds)
    )
    times = {name: median(measured[name] for measured in rounds) for name in actions}
    with FlopCounterMode(display=False) as counter:
        steps["stock"]()
    flops, peak = counter.get_total_flops(), 2 * len(square) ** 3 / times["product"]
    print(f"{hardware()}; a large matrix product runs at {peak / 1e9:.0f} GFLOP/s")
    for name in steps:
        print(f"{name}: {1e3 * times[name]:.0f} ms, {times['stock'] / times[name]:.2f}×")
    print(f"The step's {flops / 1e9:.1f} GFLOP would take {1e3 * flops / peak:.0f} ms at that rate")
    print(f"stabgap's time: {shares(steps['stabgap'])}")


if __name__ == "__main__":
    main()
