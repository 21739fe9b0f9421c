"""The fused attention of PyTorch and of other packages, as contenders."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pointattn import Packing, torch_internals
from pointattn.profiling import machine
from pointattn.profiling.trial import FORWARD, Trial
from pointattn.profiling.workload import Contender, formula, installed, on_cpu, on_gpu
from pointattn.profiling.workloads import formulas

Run = Callable[..., Tensor]

WITH_FLASHSLICE = installed("flashslice", on_gpu)


def heads_first(inputs: Sequence[Any]) -> list[Any]:
    """Stores q, k and v, the first three inputs, head by head, which spares matrix products a copy."""
    return [*(x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in inputs[:3]), *inputs[3:]]


def attention_rivals(
    bias: bool,
    around: Callable[[Run], Run] = lambda run: run,
    arrange: Callable[[Sequence[Any]], Sequence[Any]] = heads_first,
) -> dict[str, Contender]:
    """Every way in which PyTorch computes point-wise attention, alone or inside the layer that `around` builds."""
    plain, sdpa, flex = map(around, (formulas.attention, formulas.sdpa, formulas.flex))
    rivals = formula(plain, arrange=arrange)
    if bias:
        rivals["sdpa-bias"] = Contender(sdpa, arrange)
        rivals["sdpa-bias-compile"] = Contender(sdpa, arrange, compiled=True)
    else:
        rivals["sdpa-cpu"] = Contender(sdpa, arrange, applies=on_cpu)
        for name, backend, applies in (
            ("flash", SDPBackend.FLASH_ATTENTION, _flash_applies),
            ("cudnn", SDPBackend.CUDNN_ATTENTION, _flash_applies),
            ("efficient", SDPBackend.EFFICIENT_ATTENTION, on_gpu),
        ):
            rivals[f"sdpa-{name}"] = Contender(sdpa, arrange, partial(sdpa_kernel, backend), applies)
    return rivals | {"flex": Contender(flex, arrange, applies=_flex_applies, compiled=True, tuned=True)}


def _flash_applies(trial: Trial, device: torch.device) -> bool:
    """FlashAttention and cuDNN's attention take 16 bits, on the same GPUs that have bfloat16."""
    return on_gpu(trial, device) and trial.case.dtype != "float32" and machine.has_bfloat16(device)


def _flex_applies(trial: Trial, device: torch.device) -> bool:
    return trial.case.width >= 16 if on_gpu(trial, device) else trial.mode == FORWARD


def varlen(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = _varlen_bounds(packing, q.device)
    attend = partial(varlen_attn, cu_seq_q=bounds, cu_seq_k=bounds, max_q=longest, max_k=longest)
    return formulas.padded(attend, q, k, v)


@lru_cache(maxsize=1)
def _varlen_bounds(packing: Packing, device: torch.device) -> tuple[Tensor, int]:
    return packing.bounds_on(device).int(), int(packing.lengths.max())


def varlen_rivals(run: Run, packed: bool) -> dict[str, Contender]:
    """`varlen_attn` with its own choice of kernels, which is cuDNN on some cards, and held to FlashAttention."""

    def applies(trial: Trial, device: torch.device) -> bool:
        return trial.case.packed == packed and _flash_applies(trial, device)

    contender = partial(Contender, run, applies=applies, takes_packing=True)
    return {"sdpa-varlen": contender(), "sdpa-varlen-flash": contender(context=torch_internals.varlen_without_cudnn)}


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

    return Contender(run, arrange, applies=WITH_FLASHSLICE)
