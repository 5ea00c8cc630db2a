"""Attention and rotary position embedding."""

import math

import torch
from torch import Tensor

from ._arguments import one_of, value_errors


@value_errors
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    sliding_window: int | None = None,
    align: str = "top_left",
) -> Tensor:
    """Scaled dot-product attention of [..., H, L, E] queries over [..., H, S, E] keys.

    A bool `attn_mask` is true where a key may be seen; a float one is added to the scores. `is_causal` hides
    keys after the query's position, and `sliding_window=w` hides keys w or more positions away. All three
    combine, and a query that is left with no key gives zeros.

    Query i stands at position i under `align="top_left"`, as in torch. Under "bottom_right" it stands at
    i + S - L, as in FlashAttention and in decoding from a cache.
    """
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, since a random mask has no reference, got {dropout_p}")
    one_of("align", align, ("top_left", "bottom_right"))
    if sliding_window is not None and sliding_window < 1:
        raise ValueError(f"sliding_window must be at least 1, got {sliding_window}")
    _check_shapes(query, key, value)
    key = _match_heads("key", key, query, enable_gqa)
    value = _match_heads("value", value, query, enable_gqa)

    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if attn_mask is not None:
        scores = _apply_mask(scores, attn_mask)
    if is_causal or sliding_window is not None:
        queries, keys = scores.shape[-2:]
        first = keys - queries if align == "bottom_right" else 0
        behind = torch.arange(first, first + queries, device=query.device)[:, None]
        behind = behind - torch.arange(keys, device=query.device)
        if is_causal:
            scores = scores.masked_fill(behind < 0, -math.inf)
        if sliding_window is not None:
            scores = scores.masked_fill(behind.abs() >= sliding_window, -math.inf)

    # Filling before the softmax as well as after it keeps NaN out of the gradients.
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0) @ value


@value_errors
def rotary_embedding(
    input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, rotary_dim: int | None = None
) -> Tensor:
    """Rotate pairs among the first R = `rotary_dim` features (all by default); the rest pass through.

    Feature i pairs with i + R/2, or if `interleaved` 2i pairs with 2i + 1. `cos` and `sin` broadcast against
    the leading axes, and end in R/2 entries (one per pair) or R (one per feature).
    """
    features = input.shape[-1]
    width = features if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= features:
        raise ValueError(f"rotary_dim must be even and within the input's {features} features, got {width}")
    if cos.shape != sin.shape or cos.shape[-1:] not in ((width // 2,), (width,)):
        raise ValueError(
            f"cos and sin must have one shape that ends in {width // 2} or {width}, "
            f"got {list(cos.shape)} and {list(sin.shape)}"
        )
    _check_broadcast("cos", cos, (*input.shape[:-1], cos.shape[-1]))

    def join(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)

    if cos.shape[-1] != width:
        cos, sin = join(cos, cos), join(sin, sin)
    head = input[..., :width]
    real, imaginary = (head[..., ::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
    return torch.cat((head * cos + join(-imaginary, real) * sin, input[..., width:]), -1)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ValueError(f"inputs need at least 2 dims, got {shapes}")
    if query.shape[-1] != key.shape[-1] or query.shape[-1] == 0:
        raise ValueError(f"query and key must have one head size above 0, got {shapes}")
    if key.shape[-2] != value.shape[-2]:
        raise ValueError(f"key and value must have one length, got {shapes}")


def _match_heads(name: str, shared: Tensor, query: Tensor, enable_gqa: bool) -> Tensor:
    """Give each run of consecutive query heads its own copy of the head that they share."""
    if min(query.dim(), shared.dim()) < 3:
        return shared
    heads, groups = query.shape[-3], shared.shape[-3]
    if heads == groups or 1 in (heads, groups):
        return shared
    if not enable_gqa:
        raise ValueError(f"query has {heads} heads and {name} has {groups}: pass enable_gqa=True")
    if groups == 0 or heads % groups:
        raise ValueError(f"{name}'s {groups} heads must divide the query's {heads}")
    return shared.repeat_interleave(heads // groups, -3)


def _apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise ValueError(f"attn_mask must be a torch.Tensor or None, got {type(mask).__name__}")
    _check_broadcast("attn_mask", mask, tuple(scores.shape))
    if mask.dtype == torch.bool:
        return scores.masked_fill(~mask, -math.inf)
    if not mask.is_floating_point():
        raise ValueError(f"attn_mask must be bool or floating point, got {mask.dtype}")
    return scores + mask


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name} {list(tensor.shape)} does not broadcast to {list(shape)}")
