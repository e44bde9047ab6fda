"""FlashAttention over all the documents of a stream at once. See `attention` for the shapes."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.kernels.attention import Documents, attention_by_document, one_per_query_head
from plait.kernels.table import Kernel, Operation, Target, needs_ampere, with_gradients

# (q, k, v, documents, scale, window, dropout) to the output.
Attend = Callable[[Tensor, Tensor, Tensor, Documents, float, int | None, float], Tensor]

_WIDEST_HEAD = 256


class AttentionSizes(NamedTuple):
    head_dim: int
    queries_per_key: int
    window: int | None = None
    has_dropout: bool = False


def flash_attention_3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scale: float,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    assert not dropout
    return flash_attn_varlen_func(
        *_arguments(q, k, v, documents),
        softmax_scale=scale,
        causal=True,
        window_size=(-1, -1) if window is None else (window - 1, 0),
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )


def flash_attention_2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scale: float,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    earlier_keys = -1 if window is None else window - 1
    if dropout:  # torch's public function wraps this op, and leaves its dropout out.
        return torch.ops.aten._flash_attention_forward(
            *_arguments(q, k, v, documents),
            dropout_p=dropout,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=earlier_keys,
            window_size_right=0,
        )[0]
    options: dict[str, Any] = {"scale": scale, "window_size": (earlier_keys, 0)}
    if _varlen_shares_keys():
        options["enable_gqa"] = True
    else:
        k, v = one_per_query_head(k, v, q.shape[1])
    output = varlen_attn(*_arguments(q, k, v, documents), **options)
    assert isinstance(output, Tensor)
    return output


def _arguments(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Any, ...]:
    offsets, longest = documents.offsets, max(documents.lengths)
    return q, k, v, offsets, offsets, longest, longest


@cache
def _varlen_shares_keys() -> bool:
    """True from torch 2.12 on."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def version_2_lacks(target: Target, sizes: AttentionSizes) -> str | None:
    if sizes.head_dim % 8 or sizes.head_dim > _WIDEST_HEAD:
        return f"a head size that 8 divides, up to {_WIDEST_HEAD}"
    if target.dtype == torch.float32:
        return "--torch_dtype bfloat16 or float16"
    return needs_ampere(target)


def _version_3_lacks(target: Target, sizes: AttentionSizes) -> str | None:
    if lack := version_2_lacks(target, sizes):
        return lack
    if sizes.has_dropout:
        return "--attention_dropout 0"
    if target.deterministic and sizes.head_dim > 192:
        return "--deterministic_mode false for heads this wide"
    if find_spec("flash_attn_interface") is None:
        return "its package, from the `hopper` folder of Dao-AILab/flash-attention"
    return None


def _trial(attend: Attend, target: Target, sizes: AttentionSizes) -> list[Tensor]:
    documents = Documents((300, 1, 77), target.device)
    tokens, head_dim = sum(documents.lengths), sizes.head_dim
    queries, keys = (tokens, 2 * sizes.queries_per_key, head_dim), (tokens, 2, head_dim)
    window = sizes.window and min(sizes.window, 100)
    # The kernels draw different masks, so the rate is one that runs their dropout and drops little.
    dropout = 1e-9 if sizes.has_dropout else 0.0

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, documents, head_dim**-0.5, window, dropout)

    return with_gradients(run, *target.random(queries, keys, keys))


ATTENTION: Operation[Attend] = Operation(
    "attention",
    fast=(
        Kernel(
            "FlashAttention 3",
            flash_attention_3,
            _version_3_lacks,
            applies=lambda target: target.capability[0] == 9,
        ),
        Kernel("FlashAttention 2", flash_attention_2, version_2_lacks),
    ),
    twin=Kernel("SDPA for each document", attention_by_document),
    trial=_trial,
)
