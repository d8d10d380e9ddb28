"""Compiled runs follow eager ones."""

import pytest
from torch._dynamo.utils import counters

from support.tiny_runs import events, rows

SETTINGS = {
    "training.precision": "fp32",
    "data.augment": "resized_crop",
    "scenario.stop_after_task": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lucir", "derpp"])
def test_the_losses_agree(device, method):
    def losses(compiled):
        found = events(method, SETTINGS | {"training.compile": compiled}, device=device)
        return [row["value"] for row in rows(found, "losses")]

    assert losses(True) == pytest.approx(losses(False), rel=0.05, abs=0.01)
    assert counters["stats"]["unique_graphs"], "nothing was compiled"
    assert not counters["inductor"]["cudagraph_skips"], "CUDA graphs were skipped"
