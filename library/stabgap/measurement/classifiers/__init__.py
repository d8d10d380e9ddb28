"""The built-in classifiers. Importing this registers them."""

from . import aligned, fecam, head, knn, ldc, logistic, nmc, nmc_euclidean, ridge, sdc, slda  # noqa: F401
