"""How many operations a compiled step launches outside its graph. On a GPU each costs host time.

It counts on a CPU, and traces in place of generating code. Views and bare allocations launch
nothing, and are left out. Two choices are made as on a GPU: convolutions take none of the CPU's
own forms, and as many images' filters are made at once.
"""

import argparse
import tempfile
from collections import Counter

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import stabgap
from stabgap.data.images import batches
from stabgap.nets.cpu_kernels import convolutions
from stabgap.training.trainer import Trainer
from workload import Workload

IDLE = ("empty", "new_empty", "_unsafe_view", "_record_function", "_local_scalar")


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.in_graph = Counter(), False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (self.in_graph or func.is_view or name.startswith(IDLE)):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))

    def compiler(self, graph, _):
        def run(inputs):
            self.in_graph = True
            outputs = graph(*inputs)
            self.in_graph = False
            return outputs

        run._boxed_call = True
        return run


def count(spec):
    """The mean over the steps of the last epoch, from the end of the epoch before."""
    launches, step, seen = Launches(), Trainer.step, []

    def noted(loop, *arguments):
        terms = step(loop, *arguments)
        seen.append(((loop.place.task, loop.place.epoch), launches.counts.copy()))
        return terms

    # As with Inductor, BatchNorm's statistics change inside the graph.
    backend = aot_autograd(fw_compiler=launches.compiler, keep_inference_input_mutations=True)
    Trainer.step = noted
    with torch.compiler.set_stance(force_backend=backend), launches:
        for _ in stabgap.train(spec, device="cpu"):
            pass
    Trainer.step, steps = step, sum(at == seen[-1][0] for at, _ in seen)
    return {name: n / steps for name, n in (seen[-1][1] - seen[-1 - steps][1]).most_common()}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    convolutions.for_small_map = lambda *_: None
    batches._FILTER_NUMBERS["cpu"] = batches._FILTER_NUMBERS["cuda"]
    work = Workload(tasks=2, train_per_class=128, test_per_class=1, exemplars=0)
    with tempfile.TemporaryDirectory() as folder:
        work.write(folder)
        spec = work.spec(folder, ["head"]) | {"training.compile": True}
        counts = count(spec | {"evaluation.every_epochs": work.epochs})
    print(", ".join(f"{name} {n:.3g}" for name, n in counts.items()))
    print(f"{sum(counts.values()):.1f} operations a step")


if __name__ == "__main__":
    main()
