"""A stand-in for a GPU: its tensors say that they are on the device, and the CPU computes them.

It runs the `is_cuda` branches and CUDA's autocast, refuses to mix devices, counts each wait of the
host, and holds tensors to a share of memory. It shows nothing of kernels, their speed or their
determinism, so a run on it is never a GPU run.

`pretend_cuda` needs torch's CUDA build, and a process that was started with `preloading_shim`.
"""

import ctypes
import subprocess
import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from stabgap import runtime
from support.pretend_graph import graph_calls

CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_LIBRARY = f"{Path(runtime.__file__).parent}/"
_aten = torch.ops.aten
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_WAITING = {
    *(_aten._local_scalar_dense, _aten.equal, _aten.nonzero, _aten.masked_select),
    *(_aten._unique2, _aten.bincount),
    *(_aten._linalg_check_errors, _aten._linalg_eigh, _aten._linalg_svd),
}
"""Operations whose result, shape or error the host must read."""


class Card:
    """Does the work of a pretended device, and keeps its accounts."""

    def __init__(self, device, *, memory=80 << 30, has_float64=True):
        self.device, self.memory, self.has_float64 = device, memory, has_float64
        self.waits = Counter()
        """How often the host has waited, by the library's file and function that made it wait."""
        self.share = 1.0
        self.allocated = 0
        """Bytes of the live tensors. They are counted only under a share, since it is slow."""
        self._storages = set()

    @contextmanager
    def working(self):
        """Take over this device's tensors, in the present thread."""
        with _Constructors(self), _Operations(self):
            yield

    def wait(self):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(_LIBRARY):
            frame = frame.f_back
        place = "elsewhere"
        if frame:
            place = f"{frame.f_code.co_filename.removeprefix(_LIBRARY)} {frame.f_code.co_name}"
        self.waits[place] += 1

    def run(self, func, args, kwargs):
        given = []

        def unwrapped(tensor):
            given.append(tensor)
            return tensor.values_on_host if isinstance(tensor, _OnCard) else tensor

        host_args = _mapped(unwrapped, tuple(args))
        host_kwargs = {name: _mapped(unwrapped, value) for name, value in kwargs.items()}
        source_here, target = any(isinstance(t, _OnCard) for t in given), kwargs.get("device")
        target_here = target.type == self.device.type if target else source_here
        if not (source_here or target_here):
            return func(*args, **kwargs)
        _check_devices(func, args, kwargs, given)
        if _waits(func, args, kwargs, crosses=source_here != target_here):
            self.wait()
        if target:
            host_kwargs["device"] = _CPU
        if func is _aten.mm.default and torch.backends.cuda.matmul.fp32_precision == "tf32":
            host_args = [t.half().to(t.dtype) for t in host_args]  # both keep 10 bits
        result = runtime.with_float32_sums(func, host_args, host_kwargs)
        if func.overloadpacket.__name__.endswith("_") and _keeps_layout(func, args, result):
            return args[0]
        if result is None or not target_here:
            return result
        result = _mapped(self._wrapped, result)
        if func.is_view or func._schema.is_mutable:
            return return_and_correct_aliasing(func, args, kwargs, result)
        return result

    def _wrapped(self, tensor):
        if tensor.dtype == torch.float64 and not self.has_float64:
            raise TypeError("this device has no float64")
        if self.share < 1:
            self._allocate(tensor.untyped_storage())
        return _OnCard(tensor, self.device)

    def _allocate(self, storage):
        if id(storage) in self._storages:
            return
        if self.allocated + storage.nbytes() > self.share * self.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self._storages.add(id(storage))
        self.allocated += storage.nbytes()
        weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, storage_id, size):
        self._storages.remove(storage_id)
        self.allocated -= size


def _check_devices(func, args, kwargs, given):
    """Refuse what a GPU does. A number or an index may come from the host."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} was given the CPU's generator")
    if func.overloadpacket in _INDEXING:
        if not isinstance(args[0], _OnCard):
            raise RuntimeError(f"{func} indexes the CPU's tensor by the device's")
        given = [t for t in (args[0], *args[2:3]) if isinstance(t, torch.Tensor)]
    on_card = [isinstance(t, _OnCard) for t in given if t.ndim or isinstance(t, _OnCard)]
    if any(on_card) and not all(on_card) and func is not _aten.copy_.default:
        raise RuntimeError(f"{func} mixes this device with the CPU")


def _waits(func, args, kwargs, *, crosses):
    """Tell whether the host would stand still until the device has finished."""
    if func.overloadpacket in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not isinstance(index, _OnCard) for index in indices)
    if func is _aten.copy_.default:
        return isinstance(args[0], _OnCard) != isinstance(args[1], _OnCard) and not any(args[2:])
    if func is _aten._to_copy.default:
        return crosses and not kwargs.get("non_blocking")
    return func.overloadpacket in _WAITING


def _keeps_layout(func, args, result):
    """Tell whether an operation in place returned its first argument, with the shape it had."""
    if func is _aten.copy_.default:
        return True
    written = isinstance(args[0], _OnCard) and result is args[0].values_on_host
    return written and torch.Tag.inplace_view not in func.tags


def _mapped(function, value):
    """Apply a function to each tensor in a value. It is much quicker than `tree_map`."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, part) for part in value])
    return value


class _OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=device)
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} ran outside `Card.working`")

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("copy this tensor to the CPU first")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __repr__(self):
        return f"pretended {self.values_on_host!r}"


class _Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing here is compiled, and guarding against that costs a fifth of the time."""
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.card.run(func, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """Tensors that are made from Python's data, or pinned, skip dispatch."""

    def __init__(self, card):
        self.device = card.device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, on_card = kwargs or {}, args and isinstance(args[0], _OnCard)
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if func is torch.Tensor.new_tensor and on_card:
            func, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": self.device} | kwargs
            args = args[1:]
        to_card = str(kwargs.get("device")).startswith(self.device.type)
        if func in (torch.tensor, torch.as_tensor) and to_card:
            return func(*args, **(kwargs | {"device": _CPU})).to(self.device)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and on_card:
            tensor, index, *values = args
            index = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.as_tensor(i) if _is_listed(i) else i for i in index)
            if values and not isinstance(values[0], torch.Tensor):
                values = [tensor.new_full((), values[0])]
            args = (tensor, index, *values)
        return func(*args, **kwargs)


def _is_listed(index):
    return hasattr(index, "__len__") and not isinstance(index, torch.Tensor)


def preloading_shim(folder):
    """Build pretend_cuda.c in a folder, and return the variable that makes a process load it."""
    shim, source = folder / "shim.so", Path(__file__).with_suffix(".c")
    build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", shim, source]
    subprocess.run(build, check=True)
    return {"LD_PRELOAD": str(shim)}


def has_shim():
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "pretend_devices")


@contextmanager
def pretend_cuda(name="Pretend H100", capability=(9, 0), memory=80 << 30):
    """Make `cuda` such a card, in this thread and in those that it starts, and yield the `Card`."""
    torch._C._ensureCUDADeviceGuardSet()
    # Autograd asks after as many devices as the guard above claims, whatever Python is told.
    ctypes.c_int8.in_dll(ctypes.CDLL(None), "pretend_devices").value = 8
    torch.backends.cudnn.enabled = False
    card, (major, minor) = Card(CUDA, memory=memory), capability
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "get_device_properties": SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=memory
        ),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_current_stream_capturing": False,
    }
    answers |= dict.fromkeys(("_lazy_init", "manual_seed", "manual_seed_all", "set_rng_state"))
    calls = {key: lambda *_, answer=answer, **__: answer for key, answer in answers.items()}
    calls |= graph_calls(card) | {
        "synchronize": lambda *_: card.wait(),
        "get_per_process_memory_fraction": lambda *_: card.share,
        "set_per_process_memory_fraction": lambda share, *_: setattr(card, "share", share),
        "memory_reserved": lambda *_: card.allocated,
        "mem_get_info": lambda *_: (memory - card.allocated, memory),
    }
    run_thread = threading.Thread.run

    def run_on_card(thread):
        # Autograd would otherwise hand the backward pass to a thread that asks the driver.
        with torch.autograd.set_multithreading_enabled(False), card.working():
            run_thread(thread)

    with ExitStack() as stack:
        for context in (
            patch.multiple(torch.cuda, **calls),
            patch.object(torch.accelerator, "current_accelerator", lambda **_: None),
            patch.object(torch, "_has_compatible_shallow_copy_type", _on_one_device),
            patch.object(threading.Thread, "run", run_on_card),
            sdpa_kernel(SDPBackend.MATH),
            torch.autograd.set_multithreading_enabled(False),
            card.working(),
        ):
            stack.enter_context(context)
        yield card


def _on_one_device(first, second):
    return first.device == second.device
