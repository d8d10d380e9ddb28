"""The built-in scenarios, a file for each. Importing this registers them."""

from stabgap.scenarios import blurry, by_class, by_task, domain, homogeneous

__all__ = ["blurry", "by_class", "by_task", "domain", "homogeneous"]
