"""When a layer may leave its plain formula for a cheaper one, and when the plain one is the cheaper."""

from torch import nn

from pointattn.backend import current_backend

_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.BatchNorm1d, nn.ReLU)


def are_plain(*layers: nn.Module) -> bool:
    """Whether their weights say all that the layers do: nothing replaces, wraps or hooks them."""
    return all(
        type(layer) in _PLAIN_LAYERS and not layer._forward_hooks and not layer._forward_pre_hooks for layer in layers
    )


def prefers_formula(is_small: bool) -> bool:
    """Small inputs are bound by Python, where the plain formula has the fewest steps. A named backend is obeyed."""
    backend = current_backend()
    return backend == "reference" or (backend == "auto" and is_small)
