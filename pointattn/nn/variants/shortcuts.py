"""When a layer may leave its plain formula for a cheaper one, and when the plain one is the cheaper."""

from torch import Tensor, nn

from pointattn.backend import current_backend

_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.BatchNorm1d, nn.ReLU)
# Below this many elements a tensor stays in a CPU's cache, or costs a GPU less than the launches that would avoid it.
_CPU_SMALL, _GPU_SMALL = 2**21, 2**24


def are_plain(*layers: nn.Module) -> bool:
    """Whether their weights say all that the layers do: nothing replaces, wraps or hooks them."""
    return all(
        type(layer) in _PLAIN_LAYERS and not layer._forward_hooks and not layer._forward_pre_hooks for layer in layers
    )


def small_size(features: Tensor) -> int:
    """The most elements that an intermediate tensor may have on that device before avoiding it pays."""
    return _CPU_SMALL if features.is_cpu else _GPU_SMALL


def prefers_formula(elements: int, features: Tensor) -> bool:
    """Whether to run the plain formula, given the size of its largest tensor. A named backend is obeyed."""
    backend = current_backend()
    return backend == "reference" or (backend == "auto" and elements <= small_size(features))
