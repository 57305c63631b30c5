"""Runs a model in float32 while its weights stay as they are stored: in 16 bits, and mapped from their files.

bfloat16 arithmetic is ten times slower than float32 on a CPU that lacks it, and float16 overflows in some
architectures. Converting a block of a weight just before it is used costs almost nothing, and halves the memory.
"""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from typing import Any, Self

import psutil
import torch
from torch.utils._pytree import tree_map_only

MIN_ELEMENTS = 2**18  # a smaller weight is converted once
BLOCK_ELEMENTS = 2**19  # converted at a time on a CPU, so that the block stays in its cache
_aten = torch.ops.aten


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


class StoredWeight(torch.Tensor):
    """A weight that shows the dtype and device of the computation, and is converted to them at each use.

    A backward pass keeps this tensor too, so it holds no converted copy either.
    """

    stored: torch.Tensor
    is_streamed: bool  # its pages leave this process after each use, and are mapped again at the next

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: torch.Tensor, dtype: torch.dtype, device: torch.device, is_streamed: bool) -> Self:
        layout = stored.shape, stored.stride(), stored.storage_offset()
        with torch.inference_mode(False):  # a view shares the version counter of its weight, so it needs one
            self: Self = cls._make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)
        self.stored, self.is_streamed = stored, is_streamed
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op is _aten.linear.default and isinstance(args[1], cls):
            return _add(args[1].use(lambda weight: _multiply(first, weight.T)), *args[2:])
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op is _aten.mm.default and isinstance(args[1], cls):
            return args[1].use(lambda weight: _multiply(first, weight))
        if op is _aten.addmm.default and isinstance(args[2], cls) and not kwargs:
            return _add(args[2].use(lambda weight: _multiply(args[1], weight)), first)
        if op is _aten.embedding.default and isinstance(first, cls):
            return first.use(lambda table: table[args[1].to(table.device)].to(first.device, first.dtype))
        if isinstance(first, cls) and op.is_view:
            views = op(first.stored, *args[1:], **kwargs)
            return tree_map_only(
                torch.Tensor, lambda one: cls(one, first.dtype, first.device, first.is_streamed), views
            )
        if isinstance(first, cls) and op._schema.is_mutable:  # RWKV rescales its weights at the first pass
            op(first.stored, *args[1:], **kwargs)
            first.is_streamed = False
            return first
        args, kwargs = tree_map_only(cls, cls.converted, (args, kwargs))
        return op(*args, **kwargs)

    def converted(self) -> torch.Tensor:
        return self.use(lambda stored: stored.to(self.device, self.dtype, copy=True))

    def use(self, compute: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        result = compute(self.stored)
        if self.is_streamed:
            _unmap(self.stored)
        return result


def _add(product: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return product if bias is None else product.add_(bias)


def _multiply(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """states @ weight, in the dtype and on the device of the states."""
    if weight.dtype == torch.bfloat16 and has_bfloat16(states.device):
        return (states.bfloat16() @ weight.to(states.device)).to(states.dtype)
    if not states.is_cpu or weight.dtype == states.dtype:
        return states @ weight.to(states)
    rows = states.reshape(-1, len(weight))
    if weight.stride(0) == 1:  # blocks follow the order in memory
        blocks = weight.T.split(max(1, BLOCK_ELEMENTS // len(weight)))
        product = torch.cat([rows @ block.to(rows.dtype).T for block in blocks], dim=1)
    else:
        size, product = max(1, BLOCK_ELEMENTS // weight.shape[1]), rows.new_zeros(len(rows), weight.shape[1])
        for columns, block in zip(rows.split(size, dim=1), weight.split(size), strict=True):
            product.addmm_(columns, block.to(rows.dtype))
    return product.view(*states.shape[:-1], weight.shape[1])


def _unmap(tensor: torch.Tensor) -> None:
    """Frees the pages of an unchanged tensor that is mapped from a file. They stay in the system's file cache."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    length = max(0, tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _mapped_weight_files() -> list[range]:
    maps = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    return [
        range(*(int(edge, 16) for edge in one.addr.split("-")))
        for one in maps
        if one.path[0] == "/" and not one.anonymous
    ]


def compute_in(network: torch.nn.Module, dtype: torch.dtype, *, stream_to: torch.device | None = None) -> None:
    """Makes the network compute in `dtype`. With `stream_to` it runs there, and large weights stay in their files."""
    files, replacements = _mapped_weight_files() if stream_to else [], dict[torch.Tensor, torch.nn.Parameter]()

    def replace(weight: torch.Tensor) -> torch.Tensor:
        device = stream_to or weight.device
        if weight.numel() < MIN_ELEMENTS or weight.dim() < 2 or (weight.dtype == dtype and not stream_to):
            return weight.to(device, dtype)
        return StoredWeight(weight, dtype, device, any(weight.data_ptr() in file for file in files))

    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight not in replacements:  # tied weights stay tied
                replacements[weight] = torch.nn.Parameter(replace(weight.detach()), requires_grad=False)
            setattr(module, name, replacements[weight])
        for name, buffer in module.named_buffers(recurse=False):
            wider = torch.promote_types(buffer.dtype, dtype) if buffer.is_floating_point() else None
            setattr(module, name, buffer.to(stream_to, wider))
