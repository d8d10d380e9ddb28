"""Fitting a spec to its kind of input, by what its data, backbone and method declare."""

from typing import Any

from stabgap import registry
from stabgap.data.kinds import KINDS, kind_of
from stabgap.errors import SpecError, some
from stabgap.nets.backbones.hugging_face import PREFIX
from stabgap.spec.keys import FlatSpec
from stabgap.spec.schema import RunSpec, names_file


def fill_first_defaults(settings: FlatSpec, dataset: Any, method: Any) -> None:
    """Fill in what comes before a method's defaults, and refuse a backbone for other inputs."""
    if isinstance(name := settings.get("model.backbone"), str) and names_file(name):
        settings["model.backbone"] = PREFIX + name
    first = dataset.first_defaults(settings)
    kind = KINDS[first.get("data.inputs", "images")]
    if isinstance(name := settings.get("model.backbone", first.get("model.backbone")), str):
        backbone = _backbone(name)
        if kind.name not in backbone.inputs:
            entries = registry.entries("backbone")
            able = [_shown(e.name) for e in entries if kind.name in e.component.inputs]
            raise SpecError(
                "model.backbone",
                f"{name} cannot take {kind.name}, which the data {settings['data.name']} is; "
                f"use one of {some(able, 20)}, or set data.name.",
            )
        first = {**first, **backbone.first_defaults(settings)}
    if not kind.has_pixels:
        first = {**first, **{f"method.{k}": off for k, off in method.image_options.items()}}
    for key, value in first.items():
        settings.setdefault(key, value)


def check_inputs(spec: RunSpec) -> None:
    """Refuse a method or a setting that the run's kind of input cannot serve."""
    kind, name = kind_of(spec.data), spec.method.name
    method = registry.find("method", name).component
    if spec.training.compile and not kind.has_one_shape:
        raise SpecError("training.compile", f"batches of {kind.name} differ in shape; remove this.")
    if kind.has_pixels:
        return
    if spec.model.backbone == "none" and not getattr(spec.method, "anchor_head", True):
        raise SpecError(
            "method.anchor_head",
            f"without a backbone, {name} has only the head to hold; remove it.",
        )
    if method.needs_images:
        raise SpecError(
            "method.name", f"{name} works on images, and the data is {kind.name}; use another."
        )
    for option, off in method.image_options.items():
        if getattr(spec.method, option) != off:
            raise SpecError(
                f"method.{option}", f"this is for images, and the data is {kind.name}; remove it."
            )


def _backbone(name: str) -> Any:
    try:
        return registry.find("backbone", name).component
    except SpecError:
        if "/" not in name:
            raise
        raise SpecError(
            "model.backbone",
            f"no backbone named {name!r} is installed; for a model on the Hugging Face hub write "
            f"{PREFIX}{name}, and for a folder ./{name}.",
        ) from None


def _shown(name: str) -> str:
    return f"{name}<name>" if name.endswith("/") else name
