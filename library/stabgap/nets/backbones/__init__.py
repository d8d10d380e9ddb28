"""The built-in backbones. Importing this registers them."""

from stabgap.nets.backbones import resnet, tiny, zoo

__all__ = ["resnet", "tiny", "zoo"]
