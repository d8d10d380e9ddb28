"""A plain learner, and one for each way in which real ones are hard to measure."""

import copy
import logging
import pickle
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def get_model(model_name, args):
    return globals()[model_name.title().replace("_", "")](args)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convnet = nn.Sequential(
            nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(0.1)
        )
        self.fc = None

    def update_fc(self, columns):
        old, self.fc = self.fc, nn.Linear(12, columns, bias=False)
        if old is not None:
            self.fc.weight.data[: old.out_features] = old.weight.data

    def extract_vector(self, images):
        return self.convnet(images)

    def forward(self, images):
        features = self.convnet(images)
        return {"logits": self.fc(features), "features": features}


class Replay:
    columns_per_class = 1

    def __init__(self, args):
        self.args, self._network, self._memory = args, Network(), None
        self._cur_task, self._known_classes, self._total_classes = -1, 0, 0

    def _get_memory(self):
        return self._memory

    def incremental_train(self, data_manager):
        self._cur_task += 1
        self._total_classes += data_manager.get_task_size(self._cur_task)
        self._network.update_fc(self._total_classes * self.columns_per_class)
        new = range(self._known_classes, self._total_classes)
        train = data_manager.get_dataset(new, "train", "train", appendent=self._get_memory())
        test = data_manager.get_dataset(range(self._total_classes), "test", "test")
        self.train_loader = DataLoader(train, 8, shuffle=True, drop_last=True)
        self.test_loader = DataLoader(test, 5)
        self._train()
        kept = [row for c in range(new.stop) for row in np.flatnonzero(train.labels == c)[:4]]
        self._memory = train.paths[kept], train.labels[kept]

    def _train(self):
        self._fit(self._network)

    def _fit(self, network):
        network.train()
        optimizer = torch.optim.SGD(network.parameters(), self.args["lr"], momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        for _ in range(self.args["epochs"]):
            losses = []
            for _, images, labels in self.train_loader:
                loss = F.cross_entropy(network(images)["logits"], labels * self.columns_per_class)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            scheduler.step()
            logging.info("loss %.5f", np.mean(losses))
            if self._cur_task == 1 and "wait_for" in self.args:
                print("waiting", flush=True)
                while not Path(self.args["wait_for"]).exists():
                    time.sleep(0.05)

    def eval_task(self):
        return self._evaluate(*self._eval_cnn(self.test_loader)), None

    def after_task(self):
        self._known_classes = self._total_classes
        pickle.dumps(copy.deepcopy(self))

    def _evaluate(self, best, labels):
        return {"top1": np.around(100 * np.mean(best[:, 0] == labels), 2)}

    def _scores(self, images):
        return self._network(images)["logits"][:, :: self.columns_per_class]

    @torch.no_grad()
    def _eval_cnn(self, loader):
        self._network.eval()
        batches = [(torch.topk(self._scores(x), k=2, dim=1)[1], y) for _, x, y in loader]
        return tuple(torch.cat(part).numpy() for part in zip(*batches))

    def _extract_vectors(self, loader):
        self._network.eval()
        batches = [(self._network.extract_vector(x).detach(), y) for _, x, y in loader]
        return tuple(torch.cat(part).numpy() for part in zip(*batches))


class Rotations(Replay):
    """As PASS, it has four columns for each class."""

    columns_per_class = 4


class Student(Replay):
    """As FOSTER, it trains a student too, from which the next task starts."""

    def incremental_train(self, data_manager):
        self._network = getattr(self, "student", self._network)
        super().incremental_train(data_manager)

    def _train(self):
        self._fit(self._network)
        self.student = copy.deepcopy(self._network)
        self._fit(self.student)


class Prompts(Replay):
    """As L2P, its answers depend on the batch, and its network gives no features."""

    def _scores(self, images):
        return super()._scores(images + images.mean(0))

    def _extract_vectors(self, loader):
        return self._network.no_such_method(loader)


class Prototypes(Replay):
    """As SimpleCIL, it never steps an optimiser."""

    def _train(self):
        features, labels = self._extract_vectors(self.train_loader)
        for label in range(self._known_classes, self._total_classes):
            self._network.fc.weight.data[label] = torch.tensor(features[labels == label].mean(0))


class Refitted(Replay):
    """As EASE, it trains one head and predicts with another, which it fits afterwards."""

    def _train(self):
        self.means = torch.zeros(self._total_classes, 12)
        super()._train()
        features, labels = self._extract_vectors(self.train_loader)
        for label in np.unique(labels):
            self.means[label] = torch.tensor(features[labels == label].mean(0))

    def _scores(self, images):
        return self._network(images)["features"] @ self.means.T


class Restless(Replay):
    """Its evaluation talks, draws random numbers, and changes weights and attributes."""

    def _eval_cnn(self, loader):
        print("evaluating", np.random.rand())
        logging.info("evaluating")
        warnings.warn("evaluating", stacklevel=1)
        self.args["lr"] *= 0.9
        self._network.fc.weight.data *= 1.1
        self._network.train()(torch.randn(4, 8))
        return super()._eval_cnn(loader)


class Corrected(Replay):
    """It grades other predictions than those of `_eval_cnn`."""

    def eval_task(self):
        best, labels = self._eval_cnn(self.test_loader)
        return self._evaluate(best[:, ::-1], labels), None


class Boastful(Replay):
    """It prints a figure that is not the accuracy of any predictions."""

    def eval_task(self):
        return {"top1": super().eval_task()[0]["top1"] + 1}, None


class Fading(Replay):
    """Its features are NaN from the second task."""

    def _extract_vectors(self, loader):
        features, labels = super()._extract_vectors(loader)
        return features * (np.nan if self._cur_task else 1), labels


class Crashing(Replay):
    def _train(self):
        super()._train()
        if self._cur_task == 1:
            raise SystemExit(7)
