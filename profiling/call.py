"""Turns a trial into something to call."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pointattn import torch_internals
from pointattn.profiling.trial import DTYPES, FORWARD, Site, Trial
from pointattn.profiling.workload import Contender, Inputs, Workload
from pointattn.profiling.workloads import WORKLOADS

_MOST_INPUT_SETS = 8


class Call:
    """Each call runs a trial once, and returns its output followed by the gradients of a step.

    The gradients of tensor inputs come before those of parameters. Inputs and the upstream gradient hold the same
    values for every contender, in the contender's own layout.
    """

    def __init__(self, trial: Trial, site: Site, float64: bool) -> None:
        workload = WORKLOADS[trial.case.workload]
        contender = workload.contenders[trial.contender]
        self.device, self.backward = site.device, trial.mode != FORWARD and workload.differentiable
        torch.manual_seed(0)
        maker = Inputs(trial.case, site)
        inputs = [self._settle(item, float64) for item in contender.arrange(workload.inputs(maker))]
        self.tensors = [item for item in inputs if isinstance(item, Tensor)]
        self.input_bytes = sum(tensor.nbytes for tensor in self.tensors)
        self._run = _bind(workload, contender, maker)
        if workload.autocast and trial.case.dtype != "float32" and not float64:
            self._run = torch.autocast(self.device.type, DTYPES[trial.case.dtype])(self._run)
        if contender.graphed:
            self._run = _capture(self._run, inputs)
        self._dtype = DTYPES[trial.case.dtype]
        self._upstream: Tensor | None = None
        self._sets = itertools.cycle([(each, _leaves(each)) for each in self._input_sets(inputs)])

    def __call__(self) -> Sequence[Tensor]:
        inputs, leaves = next(self._sets)
        with torch.set_grad_enabled(self.backward):
            out = self._run(*inputs)
        if not self.backward:
            return (out,)
        if self._upstream is None:
            generator = torch.Generator(self.device).manual_seed(1)
            values = torch.randn(out.shape, generator=generator, device=self.device, dtype=self._dtype)
            self._upstream = torch.empty_like(out).copy_(values)
        return (out.detach(), *torch.autograd.grad(out, leaves, self._upstream, materialize_grads=True))

    def _settle(self, item: Any, float64: bool) -> Any:
        if isinstance(item, nn.Module):
            return item.to(self.device, torch.float64 if float64 else None).train(self.backward)
        if not isinstance(item, Tensor) or not item.is_floating_point():
            return item
        tensor = item.detach().double() if float64 else item.detach()
        return tensor.requires_grad_(item.requires_grad and self.backward)

    def _input_sets(self, inputs: list[Any]) -> list[list[Any]]:
        """Copies to take turns with, so that small inputs are not always found in the GPU's cache."""
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size if self.device.type == "cuda" else 0
        copies = min(2 * cache // self.input_bytes, _MOST_INPUT_SETS - 1)
        return [inputs, *([_copy(item) for item in inputs] for _ in range(copies))]


@contextmanager
def prepared(trial: Trial, site: Site, float64: bool = False) -> Iterator[Call]:
    """The trial's call, with its contender's settings in force."""
    with WORKLOADS[trial.case.workload].contenders[trial.contender].context():
        yield Call(trial, site, float64)


def _copy(item: Any) -> Any:
    return item.detach().clone().requires_grad_(item.requires_grad) if isinstance(item, Tensor) else item


def _leaves(inputs: Sequence[Any]) -> list[Tensor]:
    parameters = [parameter for item in inputs if isinstance(item, nn.Module) for parameter in item.parameters()]
    return [item for item in (*inputs, *parameters) if isinstance(item, Tensor) and item.requires_grad]


def _bind(workload: Workload, contender: Contender, maker: Inputs) -> Callable[..., Tensor]:
    run = contender.run
    one_by_one = maker.packing is not None and not contender.takes_packing
    if contender.compiled:
        run = _compile(
            run, dynamic=None if one_by_one else False, tuned=contender.tuned and maker.device.type == "cuda"
        )
    if one_by_one:
        return partial(_cloud_by_cloud, run, maker.lengths, workload.per_point)
    return run if maker.packing is None else partial(run, packing=maker.packing)


def _compile(run: Callable[..., Tensor], dynamic: bool | None, tuned: bool) -> Callable[..., Tensor]:
    torch_internals.compile_every_shape()
    # Otherwise the activations sit on the GPU, which other workers share, while backward compiles.
    torch_internals.compile_backward_with_forward()
    return torch.compile(run, dynamic=dynamic, options={"max_autotune": True} if tuned else None)


def _cloud_by_cloud(run: Callable[..., Tensor], lengths: tuple[int, ...], per_point: bool, *inputs: Any) -> Tensor:
    def by_cloud(item: Any) -> Sequence[Any]:
        if isinstance(item, Tensor) and len(item) == sum(lengths):
            return item[None].split(lengths, dim=1)  # type: ignore[arg-type]
        if isinstance(item, Tensor) and item.ndim > 2:
            return item.split(1)
        return [item] * len(lengths)

    results = [run(*arguments) for arguments in zip(*map(by_cloud, inputs), strict=True)]
    return torch.cat(results, dim=1).squeeze(0) if per_point else torch.cat(results)


def _capture(run: Callable[..., Tensor], inputs: list[Any]) -> Callable[..., Tensor]:
    """Inference from a CUDA graph. Copying the inputs into the graph's buffers is part of each call."""
    buffers = [_copy(item) for item in inputs]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):  # compilation and library handles must precede the capture
            for _ in range(3):
                run(*buffers)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            out = run(*buffers)

    def replay(*fresh: Any) -> Tensor:
        for buffer, item in zip(buffers, fresh, strict=True):
            if isinstance(item, Tensor):
                buffer.copy_(item)
        graph.replay()
        return out

    return replay
