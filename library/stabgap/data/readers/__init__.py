"""Readers of the user's own data. Importing this package registers them."""

from stabgap.data.readers.datasets import reader_for

__all__ = ["reader_for"]
