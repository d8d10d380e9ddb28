"""Keeping the batches that need no gradient within a run's share of a GPU's memory.

Their size can change a feature's last bits. So it follows from the network's shapes and the share,
and never from what happens to be free.
"""

import math
from contextlib import ExitStack
from weakref import WeakValueDictionary

from torch import Tensor
from torch.jit import ScriptModule

from stabgap.data.inputs import Inputs
from stabgap.nets.net import Net
from stabgap.runtime import usable_memory

_OUTPUTS_SHARE = 1 / 8
"""Of the memory, for the layers' outputs. The rest is for the tensors within layers, the kernels'
workspace, the weights, the optimiser and the data."""


def fit_to_memory(net: Net, *splits: Inputs) -> None:
    """Lower each split's `inference_batch_size` as far as this network needs on its device."""
    if math.isinf(memory := usable_memory(net.device)):
        return
    for inputs in splits:
        fitting = _OUTPUTS_SHARE * memory / _peak_bytes(net, inputs.example())
        if fitting < inputs.inference_batch_size:
            # A power of two, so that runs with similar shares can use each other's cached features.
            inputs.inference_batch_size = 2 ** int(math.log2(max(fitting, 1)))


def _peak_bytes(net: Net, example: Tensor) -> int:
    """Return the most that the input and the layers' outputs hold at once, for one example."""
    alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary({id(example): example})
    peak = example.nbytes

    def note(_layer: object, _inputs: object, output: object) -> None:
        nonlocal peak
        if isinstance(output, Tensor):
            alive[id(output)] = output
            peak = max(peak, sum(tensor.nbytes for tensor in alive.values()))

    with ExitStack() as hooks:
        for layer in net.extractor.modules():
            if not isinstance(layer, ScriptModule):  # it takes no hook
                hooks.enter_context(layer.register_forward_hook(note))
        net.features([example])
    return peak
