"""From the arguments of the public attention functions to checked `Scores`, and back to the caller's layout."""

from numbers import Real

from torch import Tensor

from pointattn.checks import Shape, autocast_features, check_clouds, check_float, check_queries, check_shape
from pointattn.packing import Packing
from pointattn.position import MAX_HIDDEN_UNITS, Position
from pointattn.scores import Scores, sum_dtype


def batched(tensor: Tensor, packing: object | None) -> Tensor:
    """Adds a batch axis of size 1 if the tensor is packed. `packing` is a `Packing`, its bounds, or None."""
    return tensor if packing is None else tensor.unsqueeze(0)


def unbatched(tensor: Tensor, packing: object | None) -> Tensor:
    return tensor if packing is None else tensor.squeeze(0)


def bounds_of(packing: Packing | None, tensor: Tensor) -> Tensor | None:
    return None if packing is None else packing.bounds_on(tensor.device)


def check_heads(name: str, tensor: Tensor, packing: Packing | None) -> int:
    """Require per-head features of the points. Returns the number of clouds."""
    clouds = check_clouds(name, tensor, packing, "heads", "dim")
    _check_not_hollow(name, tensor)
    return clouds


def check_values(name: str, values: Tensor, rows: Shape) -> None:
    """Require features of any width for given rows and heads."""
    check_shape(name, values, (*rows, "dim"))
    _check_not_hollow(name, values)


def read_scale(scale: float | None, dim: int) -> float:
    if scale is None:
        return int(dim) ** -0.5
    if not isinstance(scale, (float, Real)):
        raise TypeError(f"scale must be a number; got {type(scale).__name__}. Multiply a learned scale into q")
    return float(scale)


def read_term(name: str, term: Tensor, features: Tensor, *shapes: Shape) -> Tensor:
    """Checks a term of the scores, and casts it to the dtype in which the features are summed."""
    check_shape(name, term, *shapes)
    check_float(name, term, features.device)
    dtype = sum_dtype(features)
    return term if term.dtype == dtype else term.to(dtype)


def read_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    position: Position | None,
    key_bias: Tensor | None,
    keep: Tensor | None,
    packing: Packing | None,
    query_packing: Packing | None,
) -> tuple[Scores, Tensor]:
    """The scores and values of an attention from q to the points."""
    clouds = check_heads("k", k, packing)
    check_values("v", v, k.shape[:-1])
    query_packing = check_queries("q", q, clouds, packing, query_packing, *k.shape[-2:])
    q, k, v = autocast_features(q=q, k=k, v=v)
    points = k.shape[:-2]
    if keep is not None:
        keep = batched(read_term("keep", keep, k, points), packing)
    if key_bias is not None:
        key_bias = batched(read_term("key_bias", key_bias, k, points, k.shape[:-1]), packing)
        if key_bias.ndim == 2:
            key_bias = key_bias.unsqueeze(2).expand(-1, -1, k.shape[-2])
    u = t = weight = None
    if position is not None:
        if not isinstance(position, Position):
            raise TypeError(f"position must be a Position(query, key, weight); got {type(position).__name__}")
        weight = read_term("position.weight", position.weight, k, ("hidden",))
        hidden = weight.shape[0]
        if not 1 <= hidden <= MAX_HIDDEN_UNITS:
            raise ValueError(f"position.weight must have 1 to {MAX_HIDDEN_UNITS} hidden units; got {hidden}")
        u = batched(read_term("position.query", position.query, k, (*q.shape[:-2], hidden)), query_packing)
        t = batched(read_term("position.key", position.key, k, (*points, hidden)), packing)
    scores = Scores(
        q=batched(q, query_packing),
        k=batched(k, packing),
        key_gain=keep,
        key_bias=key_bias,
        u=u,
        t=t,
        weight=weight,
        query_bounds=bounds_of(query_packing, q),
        key_bounds=bounds_of(packing, k),
        scale=read_scale(scale, q.shape[-1]),
    )
    return scores, batched(v, packing)


def read_weighted(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    scale: float | None,
    position: Position | None,
    packing: Packing | None,
    query_packing: Packing | None,
) -> tuple[Scores, Tensor]:
    """The scores and values of a weighted cross-attention."""
    if keep is None:
        raise TypeError("keep must be a tensor of decision scores; got None")
    return read_attention(q, k, v, scale, position, None, keep, packing, query_packing)


def read_pooling(
    tokens: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    token_bias: Tensor | None = None,
    packing: Packing | None = None,
) -> tuple[Scores, Tensor]:
    """The scores and values of a pooling. The points are the scores' queries, and the tokens their keys."""
    clouds = check_heads("k", k, packing)
    check_values("v", v, k.shape[:-1])
    heads, dim = k.shape[-2:]
    check_shape("tokens", tokens, (clouds, "tokens", heads, dim), ("tokens", heads, dim))
    count = tokens.shape[-3]
    if count == 0:
        raise ValueError(f"tokens must hold at least one token; got shape {tuple(tokens.shape)}")
    k, tokens, v = autocast_features(k=k, tokens=tokens, v=v)
    if tokens.ndim == 3:
        tokens = tokens.expand(clouds, -1, -1, -1)
    if token_bias is not None:
        token_bias = read_term("token_bias", token_bias, k, (clouds, count, heads), (count, heads))
        token_bias = token_bias.expand(clouds, -1, -1)
    bounds, scale = bounds_of(packing, k), read_scale(scale, dim)
    scores = Scores(batched(k, packing), tokens, key_bias=token_bias, query_bounds=bounds, scale=scale)
    return scores, batched(v, packing)


def read_tokens(tokens: Tensor, rows_like: Tensor, bounds: Tensor | None) -> Tensor:
    """Checks the values that a map or an assignment is to spread. They have any width, and clouds may share them."""
    is_shared = bounds is None and isinstance(tokens, Tensor) and tokens.ndim == 3
    check_values("tokens", tokens, rows_like.shape[1:3] if is_shared or bounds is not None else rows_like.shape[:3])
    _, tokens = autocast_features(k=rows_like, tokens=tokens)
    tokens = tokens.to(rows_like.dtype)  # a map made outside autocast keeps its dtype
    return tokens.expand(rows_like.shape[0], -1, -1, -1) if is_shared else batched(tokens, bounds)


def _check_not_hollow(name: str, tensor: Tensor) -> None:
    if tensor.shape[-2] == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one head and one channel; got shape {tuple(tensor.shape)}")
