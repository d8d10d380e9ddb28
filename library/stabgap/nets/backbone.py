"""What a spec's `model.backbone` names."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import nn

from stabgap.registry import Component
from stabgap.spec.sections import ModelConfig


class Backbone(Component):
    """Subclass, write `build`, and decorate with `stabgap.register`."""

    kind = "backbone"
    stages: ClassVar[int] = 1
    """How many modules `build` returns. Methods that work on stages need two or more."""
    ends_before_relu: ClassVar[bool] = False
    """The last stage leaves its ReLU out, so that a cosine head can do without it."""
    channels: ClassVar[int | None] = None
    """Input channels, if fixed; grey images are then repeated."""
    cpus: ClassVar[int] = 4
    """The most threads that `resources.cpus: auto` gives it."""
    least_size: ClassVar[int] = 1
    can_be_pretrained: ClassVar[bool] = False
    notes: Sequence[str] = ()
    """Set by `build`, for the run's log: which weights it loaded."""

    class Config(ModelConfig):
        pass

    def __init__(self, config: Any) -> None:
        self.config = config

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        """New stages, run in order. The last gives vectors, or maps that are then averaged."""
        raise NotImplementedError
