import torch
from torch import nn
from torch.utils.data import DataLoader


class Learner(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.tasks_done = seed, 0
        self.backbone, self.head = nn.Linear(8, 6), nn.Linear(6, 4)

    def forward(self, images):
        return self.head(self.backbone(images))

    def learn(self, train_set, test_sets, class_names):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        for _ in range(2):
            for images, labels in DataLoader(train_set, 8, shuffle=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(self(images), labels).backward()
                optimizer.step()
        self.tasks_done += 1
        images, labels = map(torch.cat, zip(*(test_set.tensors for test_set in test_sets)))
        predicted = self(images)[:, : 2 * self.tasks_done].argmax(1)
        return 100 * (predicted == labels).double().mean().item()
