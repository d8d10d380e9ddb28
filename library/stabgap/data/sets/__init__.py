"""The built-in data sets. Importing this registers them."""

from stabgap.data.sets import domainnet, fine_grained, imagenet, intents, small

__all__ = ["domainnet", "fine_grained", "imagenet", "intents", "small"]
