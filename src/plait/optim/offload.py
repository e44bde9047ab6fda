"""Steps an optimizer whose state lives in host memory, and visits the device a bucket at a time.

The device does the arithmetic, so the update is the same to the bit as without offloading.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.parallel.store import Shard

# The state of three buckets is on the device at once: one arrives, one steps and one leaves.
BUCKET_ELEMENTS = 1 << 24
# Elements that are left over from a kernel's vectors round differently, so cuts must leave none.
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of a shard, which torch's optimizer takes for a parameter."""

    shard: Shard
    span: slice
    value: Tensor
    moments: dict[str, Tensor]


def in_rows(shard: Shard, moments: Mapping[str, Tensor]) -> Iterator[Rows]:
    """An embedding has more state than should be on the device at once."""
    width = shard.value[0].numel()
    fewest = math.lcm(width, _ALIGNMENT) // width
    count = fewest * max(1, BUCKET_ELEMENTS // (fewest * width))
    for start in range(0, len(shard.value), count):
        span = slice(start, start + count)
        yield Rows(shard, span, shard.value[span], {k: host[span] for k, host in moments.items()})


class Offload:
    """Copies run on two streams of their own, so both directions overlap with the arithmetic.

    Device memory is allocated and freed on the compute stream, which waits for a bucket to have
    left before it frees it. With `record_stream` instead, the host would run ahead and allocate
    every bucket before the first could be reused.
    """

    def __init__(self, parameters: Sequence[Rows], device: torch.device) -> None:
        self._buckets: list[list[Rows]] = [[]]
        elements = 0
        for rows in parameters:
            elements += rows.value.numel()
            if elements > BUCKET_ELEMENTS and self._buckets[-1]:
                self._buckets.append([])
                elements = rows.value.numel()
            self._buckets[-1].append(rows)
        self._backend: Any = torch.get_device_module(device)  # a CPU's streams do nothing
        self._inward, self._outward = self._backend.Stream(), self._backend.Stream()
        self._written = self._backend.Event()

    def step(self, inner: torch.optim.Optimizer) -> None:
        compute = self._backend.current_stream()
        arriving, leaving = self._fetch(self._buckets[0]), None
        for place, bucket in enumerate(self._buckets):
            compute.wait_stream(self._inward)
            moments = arriving
            if place + 1 < len(self._buckets):
                arriving = self._fetch(self._buckets[place + 1])
            _step_bucket(inner, bucket, moments)
            compute.wait_stream(self._outward)  # which lets the bucket before this one be freed
            leaving = moments
            self._send_back(bucket, leaving)
        compute.wait_stream(self._outward)
        self._written.record(self._outward)

    def wait(self) -> None:
        """Block until the host may read or write the state."""
        self._written.synchronize()

    def _fetch(self, bucket: Sequence[Rows]) -> list[dict[str, Tensor]]:
        moments = [{kind: torch.empty_like(rows.value) for kind in rows.moments} for rows in bucket]
        # Work that is still queued on the compute stream may use the memory just allocated.
        self._inward.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._inward):
            for rows, on_device in zip(bucket, moments, strict=True):
                for kind, host in rows.moments.items():
                    on_device[kind].copy_(host, non_blocking=True)
        return moments

    def _send_back(self, bucket: Sequence[Rows], moments: Sequence[dict[str, Tensor]]) -> None:
        self._outward.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._outward):
            for rows, on_device in zip(bucket, moments, strict=True):
                for kind, host in rows.moments.items():
                    host.copy_(on_device[kind], non_blocking=True)


def _step_bucket(
    inner: torch.optim.Optimizer, bucket: Sequence[Rows], moments: Sequence[dict[str, Tensor]]
) -> None:
    """torch steps only the parameters that have a gradient."""
    for rows, on_device in zip(bucket, moments, strict=True):
        rows.value.grad = rows.shard.grad[rows.span]
        inner.state[rows.value] |= on_device
    inner.step()
    for rows in bucket:
        rows.value.grad = None
        inner.state[rows.value] |= rows.moments
