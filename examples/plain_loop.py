"""A plain PyTorch loop with replay, on scikit-learn's digits. Usage: plain_loop.py [FOLDER]

The lines marked with + are all that measuring it takes.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import stabgap  # +

TASKS, EPOCHS, EXEMPLARS = [[3, 8], [1, 5], [9, 0], [2, 7], [4, 6]], 5, 20


def main(folder=None):
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    held_out = torch.arange(len(y)) % 5 == 0
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2)
    memory, step = torch.zeros(0, dtype=torch.long), 0

    def batches(chosen):
        return [(x[batch], y[batch]) for batch in chosen.split(32)]

    def of_classes(classes, split):
        return (torch.isin(y, torch.tensor(classes)) & split).nonzero()[:, 0]

    with stabgap.Monitor(folder, name="plain-loop", step_series=True) as monitor:  # +
        so_far = []
        for classes in TASKS:
            monitor.begin_task(classes)  # +
            so_far += classes
            new = of_classes(classes, ~held_out)
            train = torch.cat([new, memory])
            loaders = {  # +
                "test": batches(of_classes(so_far, held_out)),  # +
                "available": batches(train),  # +
                "seen": batches(of_classes(so_far, ~held_out)),  # +
            }  # +
            for epoch in range(1, EPOCHS + 1):
                for images, labels in batches(train[torch.randperm(len(train))]):
                    optimiser.zero_grad()
                    nn.functional.cross_entropy(model(images), labels).backward()
                    optimiser.step()
                    step += 1
                    if monitor.is_due(step):  # +
                        monitor.observe_model(model, step=step, cadence="step", **loaders)  # +
                last = epoch == EPOCHS  # +
                rows = monitor.observe_model(model, step=step, task_end=last, **loaders)  # +
            memory = torch.cat([memory, new[:EXEMPLARS]])

    for row in monitor.switches:
        if (row["classifier"], row["cadence"]) == ("head", "step"):
            print(
                f"task {row['task']}: old tasks fall from {row['before']:.0%} to "
                f"{row['lowest']:.0%} after {row['lowest_step']} updates, "
                f"and end at {row['after']:.0%}"
            )
    for row in rows:
        print(f"{row['classifier']:<10}  ACC {row['acc']:6.1%}  SG {row['sg']:6.1%}")
    return rows


if __name__ == "__main__":
    main(*sys.argv[1:2])
