"""Weights laid out for products with few rows, which the CPU's BLAS runs at half the speed otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch

from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.stored_weights import has_bfloat16

USUAL_ROWS = 8
MAX_ROWS = 48  # from here on, the plain product is as fast


class PackedWeights:
    """A second copy of the weights in the faster layout. It is made only where memory is plentiful."""

    def __init__(self, model: LanguageModel) -> None:
        layers = [one for one in model.network.modules() if type(one) is torch.nn.Linear and "forward" not in vars(one)]
        is_suited = (
            torch.backends.mkldnn.is_available()
            and not has_bfloat16(model.device)
            and all(layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in layers)
            and 3 * sum(layer.weight.nbytes for layer in layers) < psutil.virtual_memory().available
        )
        pack = torch.ops.mkldnn._reorder_linear_weight if is_suited else None
        self._packed = {layer: pack(layer.weight.detach(), USUAL_ROWS) for layer in layers} if pack else {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for layer in self._packed:
            vars(layer)["forward"] = partial(self._forward, layer)
        try:
            yield
        finally:
            for layer in self._packed:
                del vars(layer)["forward"]

    def _forward(self, layer: torch.nn.Linear, states: torch.Tensor) -> torch.Tensor:
        if not 0 < states.numel() <= MAX_ROWS * layer.in_features:
            return torch.nn.functional.linear(states, layer.weight, layer.bias)
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            states, self._packed[layer], layer.bias, "none", [], ""
        )
        return product
