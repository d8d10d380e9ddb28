"""`stabgap.train` against the same forward and backward passes on ready tensors."""

import argparse
import tempfile
import time
from collections import Counter
from statistics import median

import torch
import torch.nn.functional as F

import stabgap
from stabgap.nets.net import Net
from stabgap.resolve.runs import resolve_one
from workload import LR, WORKLOADS, hardware


def ours(spec, device):
    """Its seconds, and how often its network met each batch size in each mode."""
    passes, embed = Counter(), Net.embed

    def counted(net, x):
        passes[torch.is_grad_enabled(), len(x)] += 1
        return embed(net, x)

    Net.embed, started = counted, time.perf_counter()
    for _ in stabgap.train(spec, device=device):
        pass
    Net.embed = embed
    return time.perf_counter() - started, passes


def bare(spec, work, device, passes):
    gpu = device.type == "cuda"
    net = Net(
        resolve_one(spec).model,
        3,
        (work.size, work.size),
        device,
        precision="bf16" if gpu else "fp32",
    )
    net.head.grow(work.classes, device)
    optimiser = torch.optim.SGD(net.parameters(), LR / 100, foreach=True)
    most = max(size for _, size in passes)
    x = torch.randn(most, work.size, work.size, 3, device=device).permute(0, 3, 1, 2)
    y = torch.randint(work.classes, (most,), device=device)
    started = time.perf_counter()
    for (trains, size), count in passes.items():
        net.train(trains)
        for _ in range(count):
            with torch.set_grad_enabled(trains):
                logits = net(x[:size]).logits
            if trains:
                F.cross_entropy(logits, y[:size]).backward()
                optimiser.step()
                optimiser.zero_grad()
    logits.sum().item()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, work, times = parser.parse_args().device, WORKLOADS["paper"], []
    with tempfile.TemporaryDirectory() as folder:
        work.write(folder)
        spec = work.spec(folder, ["head"])
        for _ in range(3):
            whole, passes = ours(spec, device)
            times.append((whole, bare(spec, work, torch.device(device), passes)))
    whole, least = map(median, zip(*times, strict=True))
    print(f"{device}; {hardware()}")
    print(f"stabgap.train {whole:.1f} s, bare passes {least:.1f} s: {whole / least - 1:+.1%}")


if __name__ == "__main__":
    main()
