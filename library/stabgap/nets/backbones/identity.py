"""No backbone at all, for vectors that already are features."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import field_validator
from torch import nn

from stabgap.nets.net import Backbone
from stabgap.registry import find, register


@register("none")
class NoBackbone(Backbone):
    """Passes vectors on as they are, so that the head and the classifiers work on them."""

    inputs, cpus, can_be_pretrained = ("vectors",), 1, True

    class Config(Backbone.Config):
        @field_validator("pretrained")
        @classmethod
        def _has_no_weights(cls, source: bool | str) -> bool | str:
            if isinstance(source, str):
                raise ValueError("the backbone none has no weights to load; remove this")
            return source

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        # Given features count as pretrained ones, so a method has no first task to train for them.
        first = {"model.pretrained": True, "data.standardize": False}
        options = find("method", stated["method.name"]).component.Config.model_fields
        return first | ({"method.anchor_head": True} if "anchor_head" in options else {})

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        return [nn.Identity()]
