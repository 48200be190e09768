"""What an exported file needs at run time. All that follows the imports is copied into it.

The names are prefixed, because they share a module with the user's own.
"""

import torch
import torch.utils.cpp_extension


class _FxfuseKernels:
    """Built by nvcc at the first call. PyTorch keeps the result on disk for later processes."""

    def __init__(self, name: str, capability: tuple[int, int], flags: list[str], binding: str, source: str) -> None:
        self.name, self.capability, self.flags, self.binding, self.source = name, capability, flags, binding, source
        self.module: object = None

    def build(self) -> None:
        self.module = torch.utils.cpp_extension.load_inline(
            self.name,
            self.binding,
            self.source,
            # Without hidden symbols, two exported models in one process might call each other's kernels.
            extra_cflags=["-fvisibility=hidden"],
            extra_cuda_cflags=[*self.flags, "-O2", "-Xcompiler=-fvisibility=hidden"],
            no_implicit_headers=True,
        )

    def device_of(self, x: torch.Tensor, name: str) -> torch.device:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if not x.is_cuda:
            raise ValueError(f"{name} is on {x.device}, but must be on a CUDA device")
        if (found := torch.cuda.get_device_capability(x.device)) != self.capability:
            raise RuntimeError(f"exported for compute capability {self.capability}, but {x.device} has {found}")
        return x.device

    def launch(self, plan: int, buffers: list[torch.Tensor]) -> None:
        if self.module is None:
            self.build()
        index = buffers[0].get_device()
        with torch.cuda.device(index):
            stream = torch.cuda.current_stream(index).cuda_stream
            self.module.run(plan, index, stream, *[buffer.data_ptr() for buffer in buffers])  # type: ignore[attr-defined]


class _FxfuseLayout:
    """A tensor as the kernels were planned for it. `aligned` means that it starts on a 16-byte boundary."""

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, aligned: bool = True
    ) -> None:
        self.shape, self.strides, self.dtype, self.aligned = shape, strides, dtype, aligned

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def conform(self, x: torch.Tensor, name: str, device: torch.device) -> torch.Tensor:
        """Returns `x`, or a copy if its strides or its alignment are not the planned ones."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.shape != self.shape or x.dtype != self.dtype:
            raise ValueError(f"{name} is {x.dtype}{list(x.shape)}, but was exported as {self.dtype}{list(self.shape)}")
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but must be on {device}")
        axes = zip(self.shape, self.strides, x.stride(), strict=True)
        same = x.stride() == self.strides or all(size == 1 or ours == theirs for size, ours, theirs in axes)
        if same and not (self.aligned and x.data_ptr() % 16):
            return x
        copy = self.empty(device)
        distinct = tuple(slice(None if stride else 1) for stride in self.strides)  # an expanded axis has one element
        copy[distinct] = x[distinct]
        return copy


class _FxfuseRegion:
    """A fused subgraph. Its kernels take the inputs, then the outputs, then one workspace."""

    def __init__(
        self,
        kernels: _FxfuseKernels,
        plan: int,
        inputs: list[_FxfuseLayout],
        outputs: list[_FxfuseLayout],
        workspace_bytes: int,
    ) -> None:
        self.kernels, self.plan, self.workspace_bytes = kernels, plan, workspace_bytes
        self.inputs, self.outputs = inputs, outputs

    def __call__(self, device: torch.device, *tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = [layout.conform(x, "a kernel's input", device) for layout, x in zip(self.inputs, tensors, strict=True)]
        outputs = [layout.empty(device) for layout in self.outputs]
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        self.kernels.launch(self.plan, [*inputs, *outputs, workspace])
        return outputs


def _fxfuse_attribute(model: torch.nn.Module, path: str) -> torch.Tensor:
    for name in path.split("."):
        model = getattr(model, name)
    return model  # type: ignore[return-value]


def _fxfuse_expect(name: str, given: object, exported: object) -> None:
    if isinstance(given, torch.Tensor) or given != exported:
        raise ValueError(f"{name} is {given!r}, but was exported as {exported!r}")
