"""A task's images, through each set of weights, to the observations that `Measurer` takes."""

from collections.abc import Callable, Mapping

import numpy as np

from stabgap.data.prepare import RunData
from stabgap.data.source import Indices
from stabgap.errors import DivergedError
from stabgap.learning.task import Task
from stabgap.measurement.measurer import Measurer, Role
from stabgap.measurement.observation import ByLayer, Moment, Observation, Sample
from stabgap.nets.net import evaluating
from stabgap.rows import Cadence
from stabgap.spec.sections import Evaluation
from stabgap.training.embedding import Embedder
from stabgap.training.evaluated import Chosen, Embedded, all_finite, for_steps, images_of, sample_of

Read = Callable[[Embedder, str, Indices], ByLayer]
"""The features of some "train" or "test" images."""

_TRAINING_ROLES: tuple[Role, ...] = ("available", "seen", "drift")


class Observer:
    def __init__(
        self,
        config: Evaluation,
        data: RunData,
        measurer: Measurer,
        embedders: Mapping[str, Embedder],
    ) -> None:
        self._config, self._data, self._embedders = config, data, embedders
        self._roles = {
            weights: [role for role in _TRAINING_ROLES if measurer.layers(role, weights)]
            for weights in embedders
        }
        self.before: dict[str, ByLayer] = {}
        """Within a task, its training images through the weights that ended the last."""

    def images(self, task: Task) -> Chosen:
        roles: set[Role] = {"test", *(role for own in self._roles.values() for role in own)}
        return {role: images_of(self._data, task, role) for role in roles}

    def observations(
        self, task: Task, at: Moment, images: Chosen, *, with_steps: bool, means: bool = False
    ) -> list[Observation]:
        """Of all these images, then of the step series' subset. `means` also embeds `available`."""
        embedded = self.embed(images, Embedder.features, means=means)
        if not all_finite(embedded):
            raise DivergedError("the network's output", at.task, at.step)
        found, config = [self.observation(task, images, embedded, "epoch")], self._config
        if with_steps and (config.first_steps or config.every_steps):
            subset = for_steps(self._data, config, images)
            found.append(self.observation(task, subset, embedded, "step"))
        return found

    def embed(self, images: Chosen, read: Read, *, means: bool = False) -> dict[str, Embedded]:
        """One pass of each set of weights over each split."""
        found = {}
        for weights, embedder in self._embedders.items():
            wanted = [images[role] for role in self._roles[weights]]
            if means and weights == "live":
                wanted.append(images["available"])
            trained = np.unique(np.concatenate(wanted)) if wanted else images["test"][:0]
            test = read(embedder, "test", images["test"])
            train = read(embedder, "train", trained) if wanted else {}
            with evaluating(embedder.net.head):
                logits = embedder.net.head(test[None])
            found[weights] = Embedded(images["test"], test, logits, trained, train)
        return found

    def observation(
        self, task: Task, images: Chosen, embedded: Mapping[str, Embedded], cadence: Cadence
    ) -> Observation:
        def sample(role: Role) -> Sample | None:
            features = {
                weights: own.features(role, images[role])
                for weights, own in embedded.items()
                if role == "test" or role in self._roles[weights]
            }
            return sample_of(self._data, role, images[role], features) if features else None

        test, drift = sample("test"), None
        assert test is not None
        if self.before and (now := sample("drift")):
            before = sample_of(self._data, "drift", task.data, self.before)
            drift = before.where(np.isin(task.data, images["drift"])), now
        logits = {weights: own.logits_of(images["test"]) for weights, own in embedded.items()}
        return Observation(test, logits, sample("available"), sample("seen"), drift, cadence)
