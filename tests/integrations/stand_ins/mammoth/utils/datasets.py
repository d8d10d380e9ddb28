import torch
from torch.utils.data import DataLoader, Dataset

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


def normalise(images):
    return (images - 0.5) * 6


class TestImages(Dataset):
    def __init__(self, data, targets):
        self.data, self.targets = data, targets

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return normalise(self.data[index]), self.targets[index]


class TrainImages(TestImages):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + 0.1 * torch.randn(8), label, self.data[index]


class Sequence:
    NAME, N_TASKS, N_CLASSES = "seq-animals", 3, 6

    def __init__(self, setting):
        self.SETTING, self.test_loaders = setting, []

    def get_offsets(self, task):
        return (2 * task, 2 * task + 2) if self.SETTING == "class-il" else (0, 2)

    def get_data_loaders(self):
        task = len(self.test_loaders)
        generator = torch.Generator().manual_seed(task)
        centres, first = torch.randn(2, 8, generator=generator), self.get_offsets(task)[0]

        def examples(count):
            labels = torch.arange(2 * count) % 2
            noise = torch.randn(len(labels), 8, generator=generator)
            return (centres[labels] + noise).sigmoid(), labels + first

        self.train_loader = DataLoader(TrainImages(*examples(16)), 8, True, generator=generator)
        # Tasks differ in size, so the mean of their accuracies is not the accuracy on all images.
        self.test_loaders.append(
            DataLoader(TestImages(*examples(5 + task)), 8, generator=generator)
        )
        return self.train_loader, self.test_loaders[-1]

    def get_normalization_transform(self):
        return normalise

    def get_class_names(self):
        print("Files already downloaded")
        return NAMES
