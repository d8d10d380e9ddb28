"""The built-in backbones. Importing this registers them."""

from stabgap.nets.backbones import hugging_face, identity, resnet, tiny, zoo

__all__ = ["hugging_face", "identity", "resnet", "tiny", "zoo"]
