"""`Monitor` inside other libraries' loops.

The public names are `avalanche.MonitorPlugin`, `transformers.MonitorCallback` and
`lightning.MonitorCallback`. They need the extras `avalanche`, `hf` and `lightning`.
"""
