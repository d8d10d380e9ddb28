"""Measuring PyCIL, PILOT, Mammoth and their forks with no edit: `stabgap measure`.

The command runs in its own Python, with `inside/` on its path. Adapters there watch it train, and
send predictions and features through a socket. Here, a `Monitor` turns those into a run's events.
"""

from stabgap.integrations.forks.command import CommandError, MeasuredCommand, measure
from stabgap.integrations.forks.plan import check_evaluation
from stabgap.integrations.forks.reader import MeasuredRun

__all__ = ["CommandError", "MeasuredCommand", "MeasuredRun", "check_evaluation", "measure"]
