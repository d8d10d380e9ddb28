"""Whether bf16 changes accuracy: ResNet-32 on ten classes of CIFAR-100, in both precisions.

The class order is fixed, so the seeds' spread is that of training alone. A CPU without bf16 rounds
each product's inputs and result to it, and sums in float32, as the instructions do.
"""

import argparse
from collections import defaultdict
from statistics import mean, stdev

import stabgap
from stabgap.runs.folder import task_end_rows
from stabgap.runtime import cpu_has_bf16
from workload import hardware

SPEC = {
    "data": {"name": "cifar100", "train_per_class": 100},
    "scenario": {"classes": 10, "tasks": 2, "class_order": "icarl"},
    "model": "resnet32",
    "memory": {"per_class": 20},
    "training": {"epochs": 5, "batch_size": 32, "lr": 0.02},
    "evaluation": {"classifiers": ["head", "nmc"], "first_steps": 0, "every_epochs": 100},
    "resources": {"cpus": 1},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--path", help="the data set's folder, in place of a download")
    options = parser.parse_args()
    print(f"{hardware()}; {'with' if cpu_has_bf16() else 'without'} bf16 instructions", flush=True)
    accuracies = defaultdict(list)
    for seed in range(options.seeds):
        for precision in ("fp32", "bf16"):
            spec = SPEC | {"seeds": [seed], "training.precision": precision}
            events = stabgap.train(spec | {"data.path": options.path}, device=options.device)
            *_, last = (event for event in events if event.kind == "evaluation")
            for row in task_end_rows(last):
                accuracies[row["classifier"], precision].append(100 * row["acc"])
                print(
                    f"seed {seed}, {precision}, {row['classifier']}: {row['acc']:.1%}", flush=True
                )
    for (classifier, precision), values in sorted(accuracies.items()):
        print(f"{classifier}, {precision}: {mean(values):.1f} ± {stdev(values):.1f}%")


if __name__ == "__main__":
    main()
