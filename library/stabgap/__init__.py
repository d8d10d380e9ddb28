"""Continual-learning experiments that measure what happens during training.

Only the names in `__all__`, `stabgap.testing` and `stabgap.integrations` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stabgap.client import Client
    from stabgap.data.dealing import Part, Pool
    from stabgap.data.source import Dataset, Source, Split
    from stabgap.errors import DataError, ServiceError, SpecError, StabgapError
    from stabgap.events import Event
    from stabgap.export import load
    from stabgap.learning.method import FirstTask, Method
    from stabgap.learning.phase import Batch, Draw, Phase
    from stabgap.learning.task import Task
    from stabgap.measurement.classifier import Classifier
    from stabgap.measurement.metric import Metric
    from stabgap.measurement.monitor import Monitor
    from stabgap.nets.adapters import Adapted
    from stabgap.nets.backbone import Backbone
    from stabgap.nets.lora import LowRank
    from stabgap.nets.net import Output
    from stabgap.nets.prompts import Prompted, Prompts
    from stabgap.nets.vit import check_vit
    from stabgap.registry import register
    from stabgap.scenarios.scenario import Scenario
    from stabgap.training.run import train

__version__ = "0.1.0"

__all__ = [
    "Adapted",
    "Backbone",
    "Batch",
    "Classifier",
    "Client",
    "DataError",
    "Dataset",
    "Draw",
    "Event",
    "FirstTask",
    "LowRank",
    "Method",
    "Metric",
    "Monitor",
    "Output",
    "Part",
    "Phase",
    "Pool",
    "Prompted",
    "Prompts",
    "Scenario",
    "ServiceError",
    "Source",
    "SpecError",
    "Split",
    "StabgapError",
    "Task",
    "check_vit",
    "load",
    "register",
    "train",
]

# Loaded on first use, so that `import stabgap` does not pay for torch.
_HOMES = {
    "client": ["Client"],
    "data.dealing": ["Part", "Pool"],
    "data.source": ["Dataset", "Source", "Split"],
    "errors": ["DataError", "ServiceError", "SpecError", "StabgapError"],
    "events": ["Event"],
    "export": ["load"],
    "learning.method": ["FirstTask", "Method"],
    "learning.phase": ["Batch", "Draw", "Phase"],
    "learning.task": ["Task"],
    "measurement.classifier": ["Classifier"],
    "measurement.metric": ["Metric"],
    "measurement.monitor": ["Monitor"],
    "nets.adapters": ["Adapted"],
    "nets.backbone": ["Backbone"],
    "nets.lora": ["LowRank"],
    "nets.net": ["Output"],
    "nets.prompts": ["Prompted", "Prompts"],
    "nets.vit": ["check_vit"],
    "registry": ["register"],
    "scenarios.scenario": ["Scenario"],
    "training.run": ["train"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"stabgap.{module}"), name)
    raise AttributeError(f"module 'stabgap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
