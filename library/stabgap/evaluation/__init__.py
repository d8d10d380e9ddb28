"""Measuring a network: from a snapshot of its weights to rows of results.

`evaluator` chooses the examples, `features` embeds them, `scoring` fits the classifiers and counts
their answers, and `metrics` turns the counts into columns. A `Monitor` enters at `scoring`.
"""
