"""Plans -> one CUDA translation unit: their kernels, and a host function that launches each Plan."""

from __future__ import annotations

import importlib.resources
import re
from collections.abc import Iterator, Sequence

from fxfuse.kernels.plan import Address, Kernel, Launch, Plan, Struct, TensorMap
from fxfuse.kernels.target import Gpu
from fxfuse.runtime import compiler

_FIELD_TYPES = {"i": "int", "I": "unsigned", "q": "long long", "Q": "unsigned long long"}
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_DEFINE = re.compile(r"^#define (\w+) (.*)\n", re.MULTILINE)


def resource(name: str) -> str:
    return (importlib.resources.files("fxfuse.export") / name).read_text(encoding="utf-8")


def flags(gpu: Gpu) -> list[str]:
    """nvcc's. Its shorthand, -arch=sm_90a, would add a pass for plain sm_90, which has no wgmma."""
    code = gpu.architecture
    return [*compiler.FLAGS, f"-gencode=arch={code.replace('sm', 'compute')},code={code}"]


def translation_unit(plans: Sequence[Plan], gpu: Gpu) -> str:
    # The headers read a kernel's macros, so they are repeated, in a namespace, for each setting of those.
    variants: dict[tuple[tuple[str, str], ...], list[Kernel]] = {}
    for kernel in dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches):
        variants.setdefault(tuple(_DEFINE.findall(kernel.source)), []).append(kernel)
    lines, names = [resource("launch.cuh")], dict[Kernel, str]()
    for number, (macros, kernels) in enumerate(variants.items()):
        headers = [header for kernel in kernels for header in _INCLUDE.findall(kernel.source)]
        lines += [f"#define {name} {value}" for name, value in macros]
        lines += [f"namespace variant{number} {{\n", *_with_includes(headers, set())]
        for kernel in kernels:
            space = f"kernel{len(names)}"  # two kernels may have one name, and each has its own Tiling
            names[kernel] = f"variant{number}::{space}::{kernel.name}"
            body = _DEFINE.sub("", _INCLUDE.sub("", kernel.source)).replace('extern "C" __global__', "__global__")
            lines.append(f"namespace {space} {{\n{body}}}  // namespace {space}\n")
        lines += [f"}}  // namespace variant{number}", *(f"#undef {name}" for name, _ in macros), ""]
    for number, plan in enumerate(plans):
        lines.append(f"static void plan{number}(char* const* buffers, cudaStream_t stream) {{")
        lines += [f"  {line}" for launch in plan.launches for line in _launch(launch, names[launch.kernel], gpu)]
        lines.append("}\n")
    table = ", ".join(f"plan{number}" for number in range(len(plans)))
    lines.append(f"host::Plan* host::plan(int number) {{\n  static Plan* const plans[] = {{{table}}};")
    lines.append("  return plans[number];\n}\n")
    # load_inline writes the source in the locale's encoding. Only comments are affected.
    return "\n".join(lines).encode("ascii", "backslashreplace").decode()


def _with_includes(names: Sequence[str], seen: set[str]) -> Iterator[str]:
    """The text of these headers, each after those that it includes."""
    for name in names:
        if name not in seen:
            seen.add(name)
            text = compiler.headers()[name]
            yield from _with_includes(_INCLUDE.findall(text), seen)
            yield _INCLUDE.sub("", text).replace("#pragma once\n", "")


def _launch(launch: Launch, function: str, gpu: Gpu) -> Iterator[str]:
    names = [f"a{number}" for number in range(len(launch.arguments))]
    yield "{"
    for name, argument in zip(names, launch.arguments, strict=True):
        yield "  " + (_struct(name, argument) if isinstance(argument, Struct) else _tensor_map(name, argument))
    fields = (launch.ctas, launch.threads, launch.shared_bytes, launch.cluster, gpu.hopper, launch.crew)
    shape = ", ".join(map(str, fields)).lower()
    yield f'  host::launch({function}, "{launch.kernel.name}",'
    yield f"               {{{shape}}}, stream, {', '.join(names)});"
    yield "}"


def _struct(name: str, argument: Struct) -> str:
    codes = "".join(code * int(count or 1) for count, code in re.findall(r"(\d*)(\D)", argument.format))
    members, values = [], []
    for number, (code, field) in enumerate(zip(codes, argument.fields, strict=True)):
        members.append(f"{'char*' if isinstance(field, Address) else _FIELD_TYPES[code]} f{number};")
        values.append(_pointer(field) if isinstance(field, Address) else f"{field:d}")
    return f"struct {{ {' '.join(members)} }} {name}{{{', '.join(values)}}};"


def _tensor_map(name: str, argument: TensorMap) -> str:
    arrays = argument.shape, argument.pitches, argument.box
    geometry = ", ".join(f"{{{', '.join(map(str, each))}}}" for each in arrays)
    geometry += f", CU_TENSOR_MAP_SWIZZLE_{argument.box_bytes}B, {argument.promotion}"
    pointer = _pointer(argument.view.address)
    return f"auto {name} = host::tensor_map<{argument.rank}>({argument.element}, {pointer}, {geometry});"


def _pointer(address: Address) -> str:
    return f"buffers[{address.buffer}]" + (f" + {address.offset}" if address.offset else "")
