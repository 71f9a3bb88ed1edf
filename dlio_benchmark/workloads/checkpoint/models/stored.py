"""The parameters that safetensors files hold, from their headers. A quantized value may stand for several."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlio_benchmark.io.tensorfiles.plain import safetensors_in
from dlio_benchmark.io.tensorfiles.tensor import Tensor, parsing
from dlio_benchmark.workloads.checkpoint.models.families import Shapes

_WEIGHT = re.compile(r"(weight(_packed)?|_blocks|W_q|codes|trellis)$")
# What quantization keeps beside a weight. The model that is trained has none of it.
_BESIDE_A_WEIGHT = re.compile(r"[._](qzeros|scales|g_idx|scale_inv|(weight|input|\bk|\bv)_(scale(_2)?|zero_point))$")


class Packed(Exception):
    """The headers do not show how many parameters there are."""


def stored_shapes(paths: list[Path], config: Mapping[str, Any]) -> Shapes:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        with parsing(path), path.open("rb") as file:
            tensors |= {tensor.name: tensor for tensor in safetensors_in(file, path)}
    scheme = config.get("quantization_config")
    scheme = scheme if isinstance(scheme, dict) else {}
    is_quantized = scheme or any(each.layout.startswith("F8") or _is_packed(each) for each in tensors.values())
    return dict(
        _unpacked(tensor, scheme) if _is_packed(tensor) else (name, tensor.shape)
        for name, tensor in tensors.items()
        if not (is_quantized and _BESIDE_A_WEIGHT.search(name))
    )


def _is_packed(tensor: Tensor) -> bool:
    """Even 8-bit integers may hold two weights each."""
    return tensor.layout.startswith(("int", "uint")) and bool(_WEIGHT.search(tensor.name))


def _unpacked(tensor: Tensor, scheme: Mapping[str, Any]) -> tuple[str, tuple[int, ...]]:
    name, shape, method, bits = tensor.name, tensor.shape, scheme.get("quant_method"), scheme.get("bits")
    if method == "mxfp4" and name.endswith("_blocks") and tensor.item_bytes == 1 and len(shape) > 2:
        return name.removesuffix("_blocks"), (*shape[:-2], shape[-2] * shape[-1] * 2)
    # GPTQ's `dynamic` gives layers their own widths, and AWQ's other versions have other layouts.
    is_plain = bits in (2, 3, 4, 8) and not scheme.get("dynamic") and tensor.item_bytes == 4 and len(shape) == 2
    if is_plain and bits and name.endswith(".qweight"):
        name = name.removesuffix("qweight") + "weight"
        if method == "gptq" and "marlin" not in str(scheme.get("checkpoint_format")):
            return name, (shape[1], shape[0] * 32 // int(bits))
        if method == "awq" and str(scheme.get("version", "gemm")).lower() == "gemm":
            return name, (shape[1] * 32 // int(bits), shape[0])
    how = f" with {method!s:.40}" if method else ""
    raise Packed(f"its weights are quantized{how}, and the header of {tensor.name:.80} does not show their number")
