"""A stand-in for a GPU without float64, as Apple's is, whose work the CPU really does.

Its tensors say that they are on torch's `meta` device. It refuses float64, and an operation that
mixes its tensors with the CPU's. It cannot show which kernels a real GPU lacks.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from stabgap import runtime

DEVICE, _CPU = torch.device("meta"), torch.device("cpu")
_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class _Borrowed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real):
        if real.dtype == torch.float64:
            raise TypeError("this device has no float64")
        borrowed = cls._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=DEVICE
        )
        borrowed.real_values = real
        return borrowed

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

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
        return f"borrowed {self.real_values!r}"


def _run(func, args, kwargs):
    given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    here = any(isinstance(t, _Borrowed) for t in given)
    target = kwargs.get("device")
    if not here and target != DEVICE:
        return func(*args, **kwargs)
    # As on a real GPU, a number or an index may come from the CPU.
    if func.overloadpacket in _INDEXING:
        given = [t for t in (args[0], *args[2:3]) if isinstance(t, torch.Tensor)]
    strays = any(t.ndim and not isinstance(t, _Borrowed) for t in given)
    if here and strays and func is not _aten.copy_.default:
        raise RuntimeError(f"{func} mixes this device with the CPU")
    real_args, real_kwargs = tree_map_only(_Borrowed, lambda t: t.real_values, (args, kwargs))
    result = func(*real_args, **(real_kwargs | ({"device": _CPU} if target else {})))
    if func is _aten.copy_.default:
        return args[0]
    if target == _CPU:
        return result
    result = tree_map_only(torch.Tensor, _Borrowed, result)
    return return_and_correct_aliasing(func, args, kwargs, result)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """Tensors that are made from Python's data skip dispatch, and on `meta` lose their values."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], _Borrowed):
            func, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": DEVICE} | kwargs
            args = args[1:]
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return func(*args, **(kwargs | {"device": _CPU})).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(i) if _listed(i) else i for i in index)
            args = (args[0], index, *args[2:])
        return func(*args, **kwargs)


def _listed(index):
    return hasattr(index, "__len__") and not isinstance(index, torch.Tensor)


@contextmanager
def borrowed_gpu():
    autocast = torch.autocast
    with (
        patch.object(runtime, "NO_FLOAT64", {DEVICE.type}),
        patch.object(torch, "autocast", lambda _, *more, **named: autocast("cpu", *more, **named)),
        _Constructors(),
        _Operations(),
    ):
        yield DEVICE
