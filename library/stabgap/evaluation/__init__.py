"""Scoring one set of weights with the head, NMC and the oracle NMC."""
