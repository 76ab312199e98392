"""Taking a tensor subclass apart and putting it together, without running the class's code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any, Self

import torch
from torch.nn.parameter import is_lazy

# torch keeps marks for the compiler, and cached sizes, among a tensor's attributes.
_TORCH_CACHE = re.compile(r"_(has_)?dynamo_.*|_.*_capsule(_len)?")


@dataclass(frozen=True)
class TensorParts:
    """An instance of a tensor subclass, such as a quantized weight, as its class and its data.

    A checkpoint store saves the parts, and builds the tensor from them when it loads.
    """

    cls: type[torch.Tensor]
    """The subclass."""
    data: torch.Tensor
    """A plain tensor. It is on the meta device if all the values are in `attributes`."""
    attributes: Mapping[str, Any]
    """The instance's attributes, such as codes, scales and a block size."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self | None:
        """The parts share the tensor's memory. None for torch's own parameters and `DTensor`s."""
        kind = type(tensor)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return None
        if is_lazy(tensor) or hasattr(tensor, "device_mesh"):
            return None
        with torch._C.DisableTorchFunctionSubclass():
            if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or tensor.data_ptr():
                with torch._C._DisableTorchDispatch():
                    data = torch.Tensor.detach(tensor)
            else:
                shape, stride, dtype = tensor.shape, tensor.stride(), tensor.dtype
                data = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            if tensor.requires_grad and tensor.is_leaf:
                data.requires_grad_()
        state: Any = object.__getstate__(tensor)  # a dict, or a pair of them if it has slots
        groups = state if isinstance(state, tuple) else (state,)
        items = (item for group in groups if group for item in group.items())
        return cls(kind, data, {k: v for k, v in items if not _TORCH_CACHE.fullmatch(k)})

    def build(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Make the tensor without calling its constructor. `device` is where the parts are."""
        data = self.data
        if data.is_meta:
            tensor = torch.Tensor._make_wrapper_subclass(
                self.cls,
                data.shape,
                strides=data.stride(),
                dtype=data.dtype,
                device=torch.device(device),
                requires_grad=data.requires_grad,
            )
        else:
            tensor = torch.Tensor._make_subclass(self.cls, data, data.requires_grad)
        for name, value in self.attributes.items():
            if isinstance(slot := getattr(self.cls, name, None), MemberDescriptorType):
                slot.__set__(tensor, value)
            else:
                vars(tensor)[name] = value
        return tensor

    def tensors(self) -> list[torch.Tensor]:
        """The plain tensors that hold the values, the largest first."""
        found = [] if self.data.is_meta else [self.data]
        for value in self.attributes.values():
            if isinstance(value, torch.Tensor):
                parts = TensorParts.of(value)
                found += parts.tensors() if parts else [value]
        return sorted(found, key=lambda each: -each.numel())
