"""Figures become files in a child process, which may die without taking the service along."""

import os
import signal
from contextlib import closing

import pytest

from stabgap_service.errors import SetupError
from stabgap_service.results.figures.converter import Converter
from support.processes import until

pytestmark = pytest.mark.slow
SPEC = {"mark": "point", "title": "two\nlines é"}


def test_one_child_serves_until_it_dies_and_the_next_figure_gets_another():
    with closing(Converter()) as converter:
        assert "é" in converter.convert(SPEC, "svg").decode()
        first = converter._child
        with pytest.raises(ValueError, match="conversion failed"):
            converter.convert({"mark": 7}, "svg")
        assert converter.convert(SPEC, "pdf").startswith(b"%PDF")
        assert converter._child is first

        first.poll = lambda: None  # so that its death is met in mid-figure
        os.kill(first.pid, signal.SIGKILL)
        with pytest.raises(SetupError, match="ended with status -9"):
            converter.convert(SPEC, "svg")
        assert converter.convert(SPEC, "png").startswith(b"\x89PNG")

        converter._child.stdin.close()  # as when the service is killed
        until(lambda: converter._child.poll() == 0, "the child to end with its input")
