"""A code base that stabgap does not know, for the adapter in docs/measure.md."""

import torch
from learner import Learner
from torch.utils.data import TensorDataset

NAMES = ["oak", "elm", "ash", "yew"]


def examples(classes, count):
    labels = torch.tensor(classes).repeat(count)
    return TensorDataset(centres[labels] + torch.randn(len(labels), 8), labels)


if __name__ == "__main__":
    learner = Learner(seed=5)
    centres, tests = torch.randn(4, 8), []
    for first in (0, 2):
        tests.append(examples([first, first + 1], 10))
        accuracy = learner.learn(examples([first, first + 1], 12), tests, NAMES[first : first + 2])
        print(f"top1 {accuracy:.2f}")
