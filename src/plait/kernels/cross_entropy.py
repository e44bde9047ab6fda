"""The output projection and cross-entropy in one pass, a few tokens' logits at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.compiling import TRIAL_TOKENS, compiled_kernel, run_compiled
from plait.kernels.matmul import Matmuls
from plait.kernels.table import Kernel, Operation, Target, with_gradients

# Joins the rows (log-sum-exp, target's logit, largest logit) over ranks that share a vocabulary.
JoinVocabulary = Callable[[Tensor], Tensor]


class CrossEntropy(NamedTuple):
    weighted_sum: Tensor  # the only one with a gradient
    losses: Tensor  # [tokens]
    hits: Tensor  # [tokens] whether no token is likelier than the target


class Options(NamedTuple):
    """With `join`, `head` is this rank's rows, and `targets` count from its first row."""

    matmuls: Matmuls
    softmax: "type[Softmax]"
    chunk_tokens: int  # on which the ranks that `join` must agree
    join: JoinVocabulary | None = None
    alignment: int = 1  # the head is padded to a multiple of so many rows


# Logits held at once. Every chunk reads and writes the head's whole gradient, and a GPU needs
# more tokens than a CPU to hide that. Above 32 MiB, a CPU would get fresh pages for each chunk.
_CHUNK_LOGITS = {"cpu": (1 << 23) - 1, "cuda": 1 << 28}
# Tensor cores fall to a fraction of their rate unless each row of logits starts on 16 bytes.
ALIGNMENTS = {"cpu": 1, "cuda": 8}


def plain_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
) -> CrossEntropy:
    logits = F.linear(hidden, head).float()
    losses = F.cross_entropy(logits, targets, reduction="none")
    return CrossEntropy((losses * weights).sum(), losses.detach(), logits.argmax(1) == targets)


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, options: Options
) -> CrossEntropy:
    """`hidden` is [tokens, width] and `head` is [vocabulary, width].

    The head's gradient is added to `head.grad` at once, which saves a second tensor of that size.
    So the loss must take `weighted_sum` as it is, and any factor belongs in `weights`.
    """
    if not torch.is_grad_enabled():
        hidden, head = hidden.detach(), head.detach()
    return CrossEntropy(*_CrossEntropy.apply(hidden, head, targets, weights, options))


def log_probs(hidden: Tensor, head: Tensor, targets: Tensor, options: Options) -> Tensor:
    """Each target's. The backward pass adds the head's gradient to `head.grad` itself."""
    return _LogProbs.apply(hidden, head, targets, options)


def default_chunk_tokens(vocabulary: int, device: torch.device) -> int:
    return max(_CHUNK_LOGITS[device.type] // vocabulary // 32 * 32, 128)


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients while a chunk's logits exist, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        needs_hidden, needs_head = ctx.needs_input_grad[:2]
        ctx.parameter = head if needs_head else None
        losses, hits, ctx.hidden_grad = _by_chunks(
            hidden, head, targets, weights, options, needs_hidden, ctx.parameter
        )
        ctx.mark_non_differentiable(losses, hits)
        return (losses * weights).sum(), losses, hits

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(factor == 1, "the loss must take cross_entropy's sum as it is")
        if (head := ctx.parameter) is not None and head.grad is None:
            # In a pipeline, FSDP may have taken it after an earlier micro-batch. It finishes the
            # sum over replicas only if the last one leaves a gradient too.
            head.grad = torch.zeros_like(head, dtype=torch.float32)
        hidden_grad, ctx.hidden_grad = ctx.hidden_grad, None
        return hidden_grad, None, None, None, None


class _LogProbs(torch.autograd.Function):
    """Each token's gradient is known only later, so the backward pass makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        options: Options,
    ) -> Tensor:
        ctx.save_for_backward(hidden, head, targets)
        ctx.options, ctx.parameter = options, head
        return -_by_chunks(hidden, head, targets, targets, options, False, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets = ctx.saved_tensors
        needs_hidden, needs_head = ctx.needs_input_grad[:2]
        parameter = ctx.parameter if needs_head else None
        results = _by_chunks(hidden, head, targets, -grad, ctx.options, needs_hidden, parameter)
        return results[2], None, None, None


def _by_chunks(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    options: Options,
    needs_hidden: bool,
    parameter: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return losses, hits, and the weighted losses' gradient for `hidden`, if that is needed.

    The head's is added to `parameter.grad`, if there is a parameter.
    """
    losses = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
    hits = torch.empty_like(losses, dtype=torch.bool)
    hidden_grad = torch.empty_like(hidden) if needs_hidden else None
    is_here = (targets >= 0) & (targets < len(head))
    columns = (targets * is_here)[:, None]

    matmuls, vocabulary = options.matmuls, len(head)
    if spare := -vocabulary % options.alignment:
        head = F.pad(head, (0, 0, 0, spare))
    head_grad = None if parameter is None or spare else parameter.grad
    for start in range(0, len(hidden), options.chunk_tokens):
        rows = slice(start, start + options.chunk_tokens)
        logits = matmuls.forward(hidden[rows], head)
        if spare:
            logits[:, vocabulary:].fill_(-torch.inf)
        chunk = options.softmax(logits, columns[rows])
        # In fp32, logits near 100 would leave five digits for the probabilities.
        peak = chunk.peak.double()
        own = [chunk.total.double().log() + peak, chunk.target_logit * is_here[rows], peak]
        summary = torch.stack(own)
        log_sum, target_logit, largest = options.join(summary) if options.join else summary
        losses[rows], hits[rows] = log_sum - target_logit, target_logit >= largest
        if not needs_hidden and parameter is None:
            continue
        scales = weights[rows] * (peak - log_sum).exp().float()
        grad = chunk.gradient(scales, weights[rows] * is_here[rows]).to(hidden.dtype)
        if hidden_grad is not None:
            hidden_grad[rows] = matmuls.input_gradient(grad, head)
        if parameter is not None:
            head_grad = matmuls.weight_gradient(grad, hidden[rows], head_grad)
        del logits, chunk, grad  # or they would live beside the next chunk's

    if parameter is not None:
        # Without a target the head still gets a gradient, since other ranks wait for one.
        if head_grad is None:
            head_grad = torch.zeros_like(head, dtype=torch.float32)
        if spare and parameter.grad is not None:
            parameter.grad += head_grad[:vocabulary]
        else:
            parameter.grad = head_grad[:vocabulary] if spare else head_grad
    return losses, hits, hidden_grad


class Softmax:
    """A chunk's logits, which it overwrites. `columns` is [tokens, 1]."""

    def __init__(self, logits: Tensor, columns: Tensor) -> None:
        logits, self._columns = logits.float(), columns
        self.target_logit, self.peak = logits.gather(1, columns)[:, 0], logits.amax(1)
        self._exps = logits.sub_(self.peak[:, None]).exp_()
        self.total = self._exps.sum(1)

    def gradient(self, scales: Tensor, target_weights: Tensor) -> Tensor:
        grad = self._exps.mul_(scales[:, None])
        return grad.scatter_add_(1, self._columns, -target_weights[:, None])


class _CompiledSoftmax(Softmax):
    """Reads the logits once for each result, and makes no fp32 copy of them."""

    def __init__(self, logits: Tensor, columns: Tensor) -> None:
        self._logits, self._columns = logits, columns
        self.target_logit = logits.gather(1, columns)[:, 0].float()
        self.peak, self.total = run_compiled(_peak_and_total, logits)

    def gradient(self, scales: Tensor, target_weights: Tensor) -> Tensor:
        inputs = (self._logits, self._columns, self.peak, scales, target_weights)
        return run_compiled(_logits_gradient, *inputs)


def _peak_and_total(logits: Tensor) -> tuple[Tensor, Tensor]:
    peak = logits.float().amax(1)
    return peak, (logits - peak[:, None]).exp().sum(1)


def _logits_gradient(
    logits: Tensor, columns: Tensor, peak: Tensor, scales: Tensor, target_weights: Tensor
) -> Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    grad = (logits - peak[:, None]).exp() * scales[:, None] - is_target * target_weights[:, None]
    return grad.to(logits.dtype)


def _trial(softmax: type[Softmax], target: Target, vocabulary: int) -> list[Tensor]:
    tokens = min(default_chunk_tokens(vocabulary, target.device), TRIAL_TOKENS)
    options = Options(Matmuls(), softmax, tokens, alignment=ALIGNMENTS[target.device.type])
    hidden, head = target.random((tokens, 16), (vocabulary, 16))
    targets = torch.arange(tokens, device=target.device) * 7 % vocabulary
    return with_gradients(partial(log_probs, head=head, targets=targets, options=options), hidden)


SOFTMAX: Operation[type[Softmax]] = Operation(
    "loss", fast=(compiled_kernel(_CompiledSoftmax),), twin=Kernel("plain", Softmax), trial=_trial
)
