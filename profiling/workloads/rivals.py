"""The fused attention of PyTorch and of other packages, as contenders."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pointattn import Packing
from pointattn.profiling.trial import FORWARD, Trial
from pointattn.profiling.workload import Contender, formula, on_gpu, on_gpu_with
from pointattn.profiling.workloads import formulas

Run = Callable[..., Tensor]


def heads_first(inputs: Sequence[Any]) -> list[Any]:
    """Stores q, k and v, the first three inputs, head by head, which spares matrix products a copy."""
    return [*(x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in inputs[:3]), *inputs[3:]]


def attention_rivals(bias: bool, around: Callable[[Run], Run] | None = None) -> dict[str, Contender]:
    """Every way in which PyTorch computes point-wise attention, alone or inside the layer that `around` builds."""
    arrange = list if around else heads_first
    plain, sdpa, flex = map(around or (lambda run: run), (formulas.attention, formulas.sdpa, formulas.flex))
    rivals = formula(plain, arrange=arrange)
    if bias:
        rivals["sdpa-bias"] = Contender(sdpa, arrange)
        rivals["sdpa-bias-compile"] = Contender(sdpa, arrange, compiled=True)
    else:
        rivals["sdpa-cpu"] = Contender(sdpa, arrange, applies=lambda trial, device: not on_gpu(trial, device))
        for name, backend, applies in (
            ("flash", SDPBackend.FLASH_ATTENTION, _is_16_bit_on_gpu),
            ("cudnn", SDPBackend.CUDNN_ATTENTION, _is_16_bit_on_gpu),
            ("efficient", SDPBackend.EFFICIENT_ATTENTION, on_gpu),
        ):
            rivals[f"sdpa-{name}"] = Contender(sdpa, arrange, partial(sdpa_kernel, backend), applies)
    return rivals | {"flex": Contender(flex, arrange, applies=_flex_applies, compiled=True)}


def _is_16_bit_on_gpu(trial: Trial, device: torch.device) -> bool:
    return on_gpu(trial, device) and trial.case.dtype != "float32"


def _flex_applies(trial: Trial, device: torch.device) -> bool:
    return trial.case.width >= 16 if on_gpu(trial, device) else trial.mode == FORWARD


def _varlen(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = _varlen_bounds(packing, q.device)
    return varlen_attn(q, k, v, bounds, bounds, longest, longest)  # type: ignore[return-value]


@lru_cache(maxsize=1)
def _varlen_bounds(packing: Packing, device: torch.device) -> tuple[Tensor, int]:
    return packing.bounds_on(device).int(), int(packing.lengths.max())


VARLEN = Contender(
    _varlen, applies=lambda trial, device: trial.case.packed and _is_16_bit_on_gpu(trial, device), takes_packing=True
)


def use_flashslice_tensor_cores(dtype: torch.dtype) -> None:
    """FlashSlice's fastest products that keep a dtype's accuracy. Its default leaves the tensor cores idle."""
    from flashslice.kernels import set_dot_mode

    set_dot_mode("bf16" if dtype == torch.bfloat16 else "tf32x3")


def flashslice(unpool: bool) -> Contender:
    """FlashSlice's fused soft pooling, and perhaps its unpooling."""

    def arrange(inputs: Sequence[Tensor]) -> list[Tensor]:
        tokens, k, v = inputs
        use_flashslice_tensor_cores(k.dtype)
        temperature = torch.full(k.shape[-2:-1], k.shape[-1] ** 0.5, device=k.device)
        return [*heads_first([tokens]), k, v, temperature]

    def run(tokens: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
        from flashslice.kernels import fused_deslice, fused_slice

        weight = tokens.transpose(1, 2)
        sums, mass, statistics = fused_slice(k, v, weight, None, temperature, return_stats=True)
        pooled = sums / (mass[..., None] + 1e-6)
        if unpool:
            return fused_deslice(k, weight, None, temperature, pooled, stats=statistics)
        return pooled.transpose(1, 2).to(v.dtype)

    return Contender(run, arrange, applies=on_gpu_with("flashslice"))
