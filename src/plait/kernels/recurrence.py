"""What a delta net computes between its matmuls: the short convolution, the gates and the rule.

Every tensor is laid out by key head, and a key head's channels include those of all the value heads
that share it. fla-core's Triton kernels are the fast path.
"""

from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion
from torch.utils.checkpoint import checkpoint

from plait.kernels.attention import Documents
from plait.kernels.compiling import has_compiler
from plait.kernels.delta_rule import causal_convolution, delta_rule
from plait.kernels.table import Kernel, Operation, Target, with_gradients

# fla tunes its kernels on their first input and keeps the result for every length, so the trial has
# enough tokens to fill a GPU. Triton compiles apart for a multiple of 16 tokens, so it has both.
_TRIAL_LENGTHS = ((1200, 1, 717, 130), (70, 1, 30))


class Projections(NamedTuple):
    """Of the layer's input, before any activation. Each is [tokens, key heads, channels]."""

    q: Tensor
    k: Tensor
    v: Tensor
    strengths: Tensor  # a channel for each value head
    decays: Tensor


class Weights(NamedTuple):
    q_taps: Tensor  # [key heads, channels, width]
    k_taps: Tensor
    v_taps: Tensor
    log_rates: Tensor  # [key heads, value heads of each]
    biases: Tensor


class Sizes(NamedTuple):
    key_heads: int  # on this rank
    sharing: int  # value heads for each key head
    key_dim: int
    value_dim: int
    width: int  # of the convolution


class History(NamedTuple):
    """What generation keeps of a document's tokens so far."""

    recent: Tensor  # the last tokens' q, k and v, side by side, for the convolution
    state: Tensor


# The result is shaped like `Projections.v`.
Recurrence = Callable[[Projections, Weights, Documents], Tensor]


def plain_recurrence(x: Projections, weights: Weights, documents: Documents) -> Tensor:
    def run(*tensors: Tensor) -> Tensor:
        return _recur(*_grouped(*tensors), documents.owners)[0]

    if not torch.is_grad_enabled():
        return run(*x, *weights)
    # Its fp32 steps would keep several times what the rest of the layer does.
    return checkpoint(run, *x, *weights, use_reentrant=False)


def recur_further(
    x: Projections, weights: Weights, history: History | None
) -> tuple[Tensor, History]:
    """Continue one document, or begin it if there is no history."""
    tokens = len(x.q) + (0 if history is None else len(history.recent))
    owners = torch.zeros(tokens, dtype=torch.int64, device=x.q.device)
    return _recur(x, weights, owners, history)


def _recur(
    x: Projections, weights: Weights, owners: Tensor, history: History | None = None
) -> tuple[Tensor, History]:
    """`owners` starts with the history's recent tokens."""
    tokens, _, key_dim = x.q.shape
    sharing = x.strengths.shape[2]
    mixed = torch.cat([x.q, x.k, x.v], dim=2)
    if history is not None:
        mixed = torch.cat([history.recent, mixed])
    taps = torch.cat([weights.q_taps, weights.k_taps, weights.v_taps], dim=1).flatten(0, 1)
    convolved = causal_convolution(mixed.flatten(1), taps, owners)[-tokens:]
    channels = F.silu(convolved).unflatten(1, mixed.shape[1:])
    q, k, v = channels.tensor_split([key_dim, 2 * key_dim], dim=2)
    q, k = (_unit_length(part).repeat_interleave(sharing, dim=1) for part in (q, k))
    steps = F.softplus(x.decays.float() + weights.biases.float())
    output, state = delta_rule(
        q * key_dim**-0.5,
        k,
        v.reshape(tokens, q.shape[1], -1),
        x.strengths.float().sigmoid().flatten(1),
        (-weights.log_rates.float().exp() * steps).flatten(1),
        owners[-tokens:],
        None if history is None else history.state,
    )
    return output.reshape(v.shape).to(x.v.dtype), History(mixed[-taps.shape[1] :], state)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _grouped(*tensors: Tensor) -> tuple[Projections, Weights]:
    count = len(Projections._fields)
    return Projections(*tensors[:count]), Weights(*tensors[count:])


def fla_recurrence(x: Projections, weights: Weights, documents: Documents) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    tokens, key_heads, sharing = x.strengths.shape
    value_heads = key_heads * sharing
    # fla would wait for the GPU to list the chunks. Even its copy from `cu_seqlens_cpu` blocks.
    packing = {"cu_seqlens": documents.offsets, "chunk_indices": documents.chunks}

    def convolve(channels: Tensor, taps: Tensor, heads: int) -> Tensor:
        flat = channels.reshape(1, tokens, -1)
        output, _ = causal_conv1d(flat, taps.flatten(0, 1), activation="silu", **packing)
        return output.view(1, tokens, heads, -1)

    output, _ = chunk_gated_delta_rule(
        convolve(x.q, weights.q_taps, key_heads),
        convolve(x.k, weights.k_taps, key_heads),
        convolve(x.v, weights.v_taps, value_heads),
        g=x.decays.reshape(1, tokens, value_heads),
        beta=x.strengths.reshape(1, tokens, value_heads),
        A_log=weights.log_rates.flatten(),
        dt_bias=weights.biases.flatten(),
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **packing,
    )
    return output.view(x.v.shape)


def _fla_lacks(target: Target, sizes: Sizes) -> str | None:
    if target.dtype == torch.float32:  # Its matmuls would round their inputs to TF32.
        return "--torch_dtype bfloat16 or float16"
    if sizes.key_dim > 256:
        return "key heads of at most 256 channels"
    if target.deterministic:  # It has no atomics, but the tiles decide the order of its sums.
        return "--deterministic_mode false, as it picks its tiles by timing them"
    if _version_of_fla() < "0.6.2":
        return "fla-core 0.6.2 or newer: pip install 'plait[fla]'"
    if not has_compiler(target.device):
        return "triton, gcc and an Ampere or newer GPU"
    # Older ones give wrong gradients on Hopper, and illegal memory accesses on Blackwell.
    if target.capability >= (9, 0) and _version_of_triton() < "3.7.1":
        return "triton 3.7.1 or newer on this GPU: pip install 'plait[fla]'"
    return None


def _version_of_fla() -> TorchVersion:
    """Read without importing fla, which takes seconds."""
    try:
        return TorchVersion(metadata.version("fla-core"))
    except metadata.PackageNotFoundError:
        return TorchVersion("0")


def _version_of_triton() -> TorchVersion:
    import triton  # Builds of torch install it under several names.

    return TorchVersion(triton.__version__)


def random_inputs(target: Target, sizes: Sizes, tokens: int) -> list[Tensor]:
    """Return the projections and then the weights, with heads from slow decay to fast."""
    heads, sharing, key_dim, value_dim, width = sizes
    widths = (key_dim, key_dim, sharing * value_dim)
    *inputs, biases = target.random(
        *((tokens, heads, channels) for channels in (*widths, sharing, sharing)),
        *((heads, channels, width) for channels in widths),
        (heads, sharing),
    )
    # Only a slow head carries its state from one chunk to the next.
    log_rates = torch.linspace(-5, 1, heads * sharing).view(heads, sharing)
    return [*inputs, log_rates.to(biases), biases]


def results_of(recurrence: Recurrence, inputs: list[Tensor], documents: Documents) -> list[Tensor]:
    """Return the output and every input's gradient."""
    return with_gradients(lambda *tensors: recurrence(*_grouped(*tensors), documents), *inputs)


def _trial(recurrence: Recurrence, target: Target, sizes: Sizes) -> list[Tensor]:
    results = []
    for lengths in _TRIAL_LENGTHS:
        inputs = random_inputs(target, sizes, sum(lengths))
        output, q, k, v, strengths, decays, *taps, log_rates, biases = results_of(
            recurrence, inputs, Documents(lengths, target.device)
        )
        # The last two are one sum for each head, which may cancel down to its rounding error.
        # So they are measured together with the terms of such a sum.
        of_decay = torch.cat([grad.flatten() for grad in (decays, log_rates, biases)])
        results += [output, q, k, v, strengths, of_decay, *taps]
    return results


DELTA_RULE: Operation[Recurrence] = Operation(
    "delta rule",
    fast=(Kernel("fla", fla_recurrence, _fla_lacks),),
    twin=Kernel("plain", plain_recurrence),
    trial=_trial,
)
