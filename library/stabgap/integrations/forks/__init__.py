"""Measuring PyCIL, PILOT, Mammoth and their forks with no edit: `stabgap measure`.

The command runs in its own Python, with `inside/` on its path. Adapters there watch it train, and
send predictions and features through a socket. Here, a `Monitor` turns those into a run's events.
"""
