"""The built-in data sets. Importing this registers them."""

from stabgap.data.sets import fine_grained, imagenet, own, small

__all__ = ["fine_grained", "imagenet", "own", "small"]
