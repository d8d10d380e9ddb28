"""What an epoch of training goes through: its batches of indices, and its learning rate."""

import math

import numpy as np
from numpy.typing import NDArray

from stabgap.spec.schema import Training


def shuffled_batches(
    indices: NDArray[np.int64], batch_size: int, rng: np.random.Generator
) -> list[NDArray[np.int64]]:
    """Cut one pass into batches. BatchNorm cannot train on one image, so none has only one."""
    if not len(indices):
        return []
    order = rng.permutation(indices if len(indices) > 1 else np.repeat(indices, 2))
    return np.split(order, range(batch_size, len(order) - 1, batch_size))


def lr_factor(training: Training, epoch: int) -> float:
    """Return the share of the peak rate in a phase's `epoch`, which counts from 0."""
    warmup = min(training.warmup_epochs, training.epochs - 1)
    if epoch < warmup:
        return (epoch + 1) / (warmup + 1)
    epoch, epochs = epoch - warmup, training.epochs - warmup
    match training.schedule:
        case "constant":
            return 1.0
        case "linear":
            return 1 - 0.99 * epoch / epochs
        case "cosine":
            return _half_cosine(epoch / epochs)
        case "quarter_cosine":
            # CODA-Prompt's, which stops just short of zero in the last epoch.
            return math.cos(0.99 * math.pi / 2 * epoch / max(1, epochs - 1))
        case "polynomial":
            return math.pow(1 - epoch / epochs, training.power)
        case "step":
            milestones = training.milestones or (epochs / 2, epochs * 3 / 4)
            return training.gamma ** sum(epoch >= milestone for milestone in milestones)
        case "restarts":
            # GDumb's: one gentle epoch, then cosines of 1, 2, 4, … epochs down to a hundredth.
            if epoch == 0:
                return 0.1
            start = length = 1 << (epoch.bit_length() - 1)
            last_start = 1 << max(epochs.bit_length() - 2, 0)
            if training.finish_restarts and epoch >= last_start:
                start, length = last_start, epochs - last_start
            return 0.01 + 0.99 * _half_cosine((epoch - start) / length)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
