"""Small trained parts that steer a frozen network: prompts, adapters and LoRA."""

from stabgap.nets.adapters.vit import Adapted

__all__ = ["Adapted"]
