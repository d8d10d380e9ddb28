"""Domain-incremental learning: Rotated and Permuted MNIST, corruptions, folders of domains."""

import unicodedata
from collections.abc import Iterator
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from stabgap.data.images.transforms import permutation, rotation
from stabgap.data.kinds import kind_of
from stabgap.data.task_stream import Part, Pool
from stabgap.errors import DataError, SpecError, suggest
from stabgap.registry import register
from stabgap.scenarios.scenario import Scenario
from stabgap.spec.schema import Corruption

MOST_DOMAINS = 100
_FORMS = ("rotations", "permutations", "corruptions", "domains")
_Few = Field(min_length=1, max_length=MOST_DOMAINS)


@register("domain")
class ByDomain(Scenario):
    """Every task has the same classes, in images of another kind, with a test set of its own."""

    task_classes = "same"

    class Config(Scenario.Config):
        rotations: Annotated[list[float], _Few] | None = Field(
            None, description="Each task's angle, in degrees counter-clockwise."
        )
        permutations: int | None = Field(
            None,
            ge=1,
            le=MOST_DOMAINS,
            description="Number of tasks, each with its own order of pixels.",
        )
        corruptions: Annotated[list[Corruption], _Few] | None = Field(
            None, description="Each task's corruption, the first task's too, at `data.severity`."
        )
        domains: Annotated[list[str], _Few] | Literal["all"] | None = Field(
            None,
            description="Each task's domain of the data set, by name, or `all` for every domain.",
        )

        @model_validator(mode="after")
        def _one_form(self) -> Self:
            given = [form for form in _FORMS if getattr(self, form) is not None]
            if len(given) != 1:
                raise ValueError(
                    f"give exactly one of {', '.join(_FORMS)}, as in rotations: [0, 80, 160]."
                )
            listed = self.corruptions or self.domains
            if self.rotations:
                listed = [str(angle % 360) for angle in self.rotations]
            if isinstance(listed, list) and len(set(listed)) < len(listed):
                raise ValueError(
                    f"{given[0]} has one domain twice; list each once, or use the scenario "
                    "homogeneous for tasks that are alike."
                )
            return self

    def check(self) -> None:
        if not (kind := kind_of(self.spec.data)).has_pixels and not self.config.domains:
            form = next(form for form in _FORMS if getattr(self.config, form))
            raise SpecError(
                f"scenario.{form}",
                f"these change pixels, and the data is {kind.name}; give the data a column named "
                "domain, and set scenario.domains.",
            )

    def outline(self, classes: int | None) -> list[int] | None:
        config = self.config
        if not classes or config.domains == "all":
            return None
        tasks = config.permutations or len(config.rotations or config.corruptions or config.domains)
        return [classes, *[0] * (tasks - 1)]

    def deal(self, pool: Pool) -> Iterator[Part]:
        config = self.config
        for angle in config.rotations or ():
            yield Part(transform=rotation(angle) if angle % 360 else None)
        for task in range(config.permutations or 0):
            yield Part(transform=permutation(int(pool.rng("permutation", task).integers(2**63))))
        for kind in config.corruptions or ():
            yield Part(corruption=kind)
        if config.domains:
            yield from self._named(pool)

    def _named(self, pool: Pool) -> Iterator[Part]:
        train, test = pool.train_domains, pool.test_domains
        if train is None or test is None:
            raise DataError(
                f"scenario.domains: the data {self.spec.data.name} has no domains; "
                "use folders of <domain>/<class>/ or a column named domain, or for images "
                "rotations, permutations or corruptions."
            )
        trained = {pool.domains[number]: number for number in np.unique(train)}
        # CORe50 keeps whole sessions for testing, which then serve every task.
        kept_apart = not np.isin(test, list(trained.values())).any()
        for name in trained if self.config.domains == "all" else self.config.domains:
            number = trained.get(name, trained.get(unicodedata.normalize("NFC", name)))
            if number is None:
                raise SpecError(
                    "scenario.domains",
                    f"no domain named {name!r} has training examples; {suggest(name, trained)}",
                )
            yield Part(train == number, None if kept_apart else test == number)
