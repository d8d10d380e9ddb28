"""Recording the tensor operations of a piece of Python, to run them again without that Python.

Operations are recorded below autograd and autocast. So a backward pass and every cast are in the
list as plain operations, and running it needs neither.
"""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from stabgap.runtime import random_state, set_random_state

_aten = torch.ops.aten
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_COPIES = {_aten._to_copy, _aten.copy_}
_UNSEEN_READS = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "__repr__"}
"""The methods of a tensor that hand out its values without an operation."""
_READS = "reads a tensor's value on the host"
_SHAPES = "makes a tensor whose shape depends on values"


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in an operation's arguments."""

    number: int


@dataclass(frozen=True)
class _Operation:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[int, _Slot]
    """The tensors that it makes, by their place among its flattened results."""


class Recording:
    """The operations that `record` saw.

    Tensors that existed before, such as weights, are read and changed in place whenever it runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.operations: list[_Operation] = []
        self.obstacle: str | None = None
        """Why running the operations again would be wrong, or impossible in a CUDA graph."""
        self._slots = 0
        self._made = WeakIdKeyDictionary()
        self._existing: dict[Hashable, _Slot] = {}
        self._constants: list[Tensor] = []
        self._held: dict[_Slot, Tensor] = {}
        """The existing tensors and the constants, with which a run starts."""
        self._last_use: dict[_Slot, int] = {}
        self._outputs: Any = None

    def record(self, function: Callable[[], Any]) -> Any:
        """Call `function`, once, and return what it does: tensors, in any lists or mappings."""
        with _UnseenReads(self), _Operations(self):
            outputs = function()
        self._outputs = _mapped(outputs, Tensor, self._slot_of)
        return outputs

    @torch.no_grad()
    def run(self) -> Any:
        """Do the operations again, and return the function's new outputs."""
        tensors, spent = dict(self._held), defaultdict(list)
        for slot, position in self._last_use.items():
            spent[position].append(slot)
        for position, operation in enumerate(self.operations):
            args, kwargs = _mapped((operation.args, operation.kwargs), _Slot, tensors.__getitem__)
            results = _flattened(operation.function(*args, **kwargs))
            tensors.update((slot, results[place]) for place, slot in operation.results.items())
            for slot in spent[position]:
                del tensors[slot]
        return _mapped(self._outputs, _Slot, tensors.__getitem__)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Take back whatever running the operations does within the block."""
        # Nothing can write to an expanded tensor, and neither could this.
        copies = [(t, t.clone()) for t in self._held.values() if 0 not in t.stride()]
        randomness = random_state(self.device)
        try:
            yield
        finally:
            for tensor, copy in copies:
                tensor.copy_(copy)
            set_random_state(randomness, self.device)

    @property
    def reads_host_tensors(self) -> bool:
        """Whether it reads a tensor that is not on the device. A graph keeps its present value."""
        return any(self._held[s].device.type != self.device.type for s in self._existing.values())

    def is_like(self, other: "Recording") -> bool:
        """Tell whether both do the same, with the same numbers, to the same existing tensors."""
        return (
            self.operations == other.operations
            and (self._existing, self._outputs) == (other._existing, other._outputs)
            and all(map(torch.equal, self._constants, other._constants))
        )

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], returned: Any) -> None:
        """Append an operation that has just run."""
        given = [leaf for leaf in _flattened((args, kwargs)) if isinstance(leaf, Tensor)]
        results = {n: t for n, t in enumerate(_flattened(returned)) if isinstance(t, Tensor)}
        if self.obstacle or not (given or results):  # the profiler's marks have no tensors
            return
        if obstacle := _obstacle(function, args, kwargs, given, [*results.values()], self.device):
            self.refuse(obstacle)
            return
        if function is _aten.lift_fresh.default:  # a tensor that was made from Python's numbers
            self._constants.append(returned.clone())
            function, args = _aten.clone.default, (self._hold(self._constants[-1]),)
        else:
            # An operation that works in place returns what it was given.
            results = {n: t for n, t in results.items() if not any(t is one for one in given)}
            args, kwargs = _mapped((args, kwargs), Tensor, self._slot_of)
        slots = {place: self._new_slot() for place in results}
        for place, tensor in results.items():
            self._made[tensor] = slots[place]
        self.operations.append(_Operation(function, args, kwargs, slots))

    def refuse(self, obstacle: str) -> None:
        """Note the first obstacle, with the line outside torch that is running."""
        if self.obstacle:
            return
        inner = (str(Path(torch.__file__).parent) + os.sep, __file__)
        lines = [line for line in traceback.extract_stack() if not line.filename.startswith(inner)]
        self.obstacle = obstacle
        if lines:  # a GPU's backward pass has a thread of its own, which may have none
            self.obstacle += f" ({Path(lines[-1].filename).name}, line {lines[-1].lineno})"

    def _slot_of(self, tensor: Tensor) -> _Slot:
        slot: _Slot | None = self._made.get(tensor)
        if slot is None:
            if (place := place_of(tensor)) not in self._existing:
                self._existing[place] = self._hold(tensor.detach())
            slot = self._existing[place]
        self._last_use[slot] = len(self.operations)
        return slot

    def _hold(self, tensor: Tensor) -> _Slot:
        self._held[slot := self._new_slot()] = tensor
        return slot

    def _new_slot(self) -> _Slot:
        self._slots += 1
        self._last_use[slot := _Slot(self._slots)] = len(self.operations)
        return slot


def place_of(tensor: Tensor) -> Hashable:
    """Return where a tensor's values lie. It keeps that memory from being given to another."""
    if tensor.layout != torch.strided:
        return id(tensor)
    storage = tensor.untyped_storage()
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _obstacle(
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    given: list[Tensor],
    results: list[Tensor],
    device: torch.device,
) -> str | None:
    """Say why an operation cannot be part of a CUDA graph, if it cannot."""
    kind, tags = function.overloadpacket, function.tags
    if torch.Tag.data_dependent_output in tags or kind is _aten._linalg_check_errors:
        return _READS
    if kind in _INDEXING:
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            return _SHAPES
    elif torch.Tag.dynamic_output_shape in tags:
        return _SHAPES
    if any(isinstance(leaf, torch.Generator) for leaf in _flattened((args, kwargs))):
        return "draws from a torch.Generator of its own"
    on_host = [tensor for tensor in given + results if tensor.device.type != device.type]
    if len(on_host) == len(given + results):
        if function._schema.is_mutable or torch.Tag.nondeterministic_seeded in tags:
            return "changes or draws a tensor on the host"
    elif on_host and (kind in _COPIES or any(t.ndim for t in given if t.is_cpu)):
        return "copies between the host and the device"
    return None


class _Operations(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        self._recording.add(func, args, kwargs or {}, returned)
        return returned


class _UnseenReads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _UNSEEN_READS:
            self._recording.refuse(_READS)
        return func(*args, **(kwargs or {}))


# torch's pytree does what these two do, but would take most of a recording's time.


def _mapped(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply a function to each leaf of this kind, within lists, tuples and dictionaries."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([_mapped(item, kind, function) for item in tree])
    if isinstance(tree, dict):
        return {name: _mapped(item, kind, function) for name, item in tree.items()}
    return tree


def _flattened(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return _flattened(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in _flattened(item)]
    return [tree]
