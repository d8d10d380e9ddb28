"""Measuring a network: from a snapshot of its weights to rows of results.

`evaluator` chooses the examples, `features` embeds them, `scoring` fits the classifiers and counts
their answers, and `metrics` turns the counts into columns. A `Monitor` enters at `scoring`.
`step_schedule` says which updates are scored. `explainer` intervenes on a network to find why its
accuracy fell, and `drop_parts` splits that fall.
"""
