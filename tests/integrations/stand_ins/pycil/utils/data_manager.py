import zlib

import numpy as np
import torch

NAMES = ["apple", "banana", "cherry", "date", "elder", "fig"]


class DataManager:
    """Holds paths, as for a folder of images, and renumbers the classes in a shuffled order."""

    use_path = True

    def __init__(self, settings):
        np.random.seed(settings["seed"])
        self._class_order = np.random.permutation(len(NAMES)).tolist()
        self.nb_tasks = settings["tasks"]
        self._train_data, self._train_targets = self._split("train", 16)
        self._test_data, self._test_targets = self._split("test", 7)

    def _split(self, split, count):
        paths = [f"{split}/{name}/{n}.png" for name in NAMES for n in range(count)]
        labels = [self._class_order.index(c) for c in range(len(NAMES)) for _ in range(count)]
        return np.array(paths), np.array(labels)

    def get_task_size(self, task):
        return len(NAMES) // self.nb_tasks

    def get_dataset(self, indices, source, mode, appendent=None):
        paths, labels = getattr(self, f"_{source}_data"), getattr(self, f"_{source}_targets")
        rows = [row for label in indices for row in np.flatnonzero(labels == label)]
        paths, labels = paths[rows], labels[rows]
        if appendent is not None:
            paths, labels = np.append(paths, appendent[0]), np.append(labels, appendent[1])
        return Images(paths, labels, augmented=mode == "train")


class Images(torch.utils.data.Dataset):
    def __init__(self, paths, labels, augmented):
        self.paths, self.labels, self.augmented = paths, labels, augmented

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = drawn(path.split("/")[1]) + drawn(path)
        if self.augmented:
            image = image + 0.1 * torch.randn(8) + 0.1 * np.random.rand()
        return index, image, self.labels[index]


def drawn(text):
    return torch.randn(8, generator=torch.Generator().manual_seed(zlib.crc32(text.encode())))
