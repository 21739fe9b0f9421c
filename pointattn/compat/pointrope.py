"""A stand-in for LitePT's `pointrope`, the compiled extension behind its rotary positions."""

from torch import Tensor, nn

from pointattn.checks import check_shape
from pointattn.compat.unsupported import missing_names
from pointattn.functional import rotary

__all__ = ["PointROPE", "pointrope"]
__getattr__ = missing_names("pointrope")


def pointrope(tokens: Tensor, positions: Tensor, base: float, fwd: float) -> None:
    """Applies `functional.rotary` in place. As with the original, autograd does not see it.

    Args:
        tokens: (batch, points, heads, dim).
        positions: (batch, points, 3).
        base: the ratio that the wavelengths span.
        fwd: a factor on every angle. Its negative undoes the rotation.
    """
    check_shape("tokens", tokens, ("batch", "points", "heads", "dim"))
    tokens.detach().copy_(rotary(tokens.detach(), positions.detach() * float(fwd), base))


class PointROPE(nn.Module):
    """LitePT's module of rotary positions.

    Args:
        freq: the ratio that the wavelengths span.
        F0: a factor on every angle.
    """

    def __init__(self, freq: float = 100.0, F0: float = 1.0) -> None:
        super().__init__()
        self.base, self.F0 = freq, F0

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Returns the rotated tokens as a new tensor.

        Args:
            tokens: (batch, heads, points, dim).
            positions: (batch, points, 3).
        """
        check_shape("tokens", tokens, ("batch", "heads", "points", "dim"))
        return rotary(tokens.transpose(1, 2), positions * float(self.F0), self.base).transpose(1, 2).contiguous()
