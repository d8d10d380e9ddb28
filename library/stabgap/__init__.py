"""Continual-learning experiments that measure what happens during training.

Only the names in `__all__`, `stabgap.testing` and `stabgap.integrations` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stabgap.client import Client
    from stabgap.data.source import Dataset, Source, Split
    from stabgap.data.task_stream import Part, Pool
    from stabgap.errors import DataError, ServiceError, SpecError, StabgapError
    from stabgap.evaluation.classifiers.base import Classifier
    from stabgap.evaluation.monitor import Monitor
    from stabgap.evaluation.score_metrics import Metric
    from stabgap.export import load
    from stabgap.methods.base import FirstTask, Method
    from stabgap.methods.task import Batch, Draw, Phase, Task
    from stabgap.nets.adapters import Adapted
    from stabgap.nets.adapters.lora import LowRank
    from stabgap.nets.adapters.vit import Prompted, Prompts, check_vit
    from stabgap.nets.net import Backbone, Output
    from stabgap.optimizers import Optimizer
    from stabgap.registry import register
    from stabgap.runs.events import Event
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
    "Optimizer",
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
    "data.source": ["Dataset", "Source", "Split"],
    "data.task_stream": ["Part", "Pool"],
    "errors": ["DataError", "ServiceError", "SpecError", "StabgapError"],
    "evaluation.classifiers.base": ["Classifier"],
    "evaluation.monitor": ["Monitor"],
    "evaluation.score_metrics": ["Metric"],
    "export": ["load"],
    "methods.base": ["FirstTask", "Method"],
    "methods.task": ["Batch", "Draw", "Phase", "Task"],
    "nets.adapters": ["Adapted"],
    "nets.adapters.lora": ["LowRank"],
    "nets.adapters.vit": ["Prompted", "Prompts", "check_vit"],
    "nets.net": ["Backbone", "Output"],
    "optimizers": ["Optimizer"],
    "registry": ["register"],
    "runs.events": ["Event"],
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
