"""Small trained parts that steer a frozen network: prompts, adapters and LoRA."""

from stabgap.nets.adapters.vit import Adapted, AdaptedAndPlain

__all__ = ["Adapted", "AdaptedAndPlain"]
