"""Sends each token to its experts, wherever they are, and brings the results back.

A rank's experts run in waves, so that one wave computes while the others' rows travel. Rows in
flight are not tensors that autograd can see. Empty tensors, called tickets, stand in for them, and
make the backward pass run the same steps in reverse.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.parallel.collectives import Group, with_backward

WAVES = 4
# Up to so many experts on a rank, each gets an all-to-all of its own, and its rows arrive in order.
# More would keep the host too busy, so each wave gets one, and its rows are sorted on arrival.
_MOST_MESSAGES = 16


class _Message(NamedTuple):
    """One all-to-all."""

    home: slice  # of the rows that this rank's tokens make
    away: slice  # of the rows that its wave receives
    sent: list[int]
    received: list[int]


class Wave(NamedTuple):
    number: int
    rows: int
    counts: Tensor  # of each of its experts' rows
    sizes: list[int] | None = None  # the same numbers, if the host has them
    messages: Sequence[_Message] = ()
    order: Tensor | None = None  # sorts the rows by expert, if they do not arrive so


def count_choices(choices: Tensor, experts: int) -> Tensor:
    """Unlike bincount, this does not wait for a GPU."""
    flat = choices.flatten()
    return flat.new_zeros(experts).index_add_(0, flat, torch.ones_like(flat))


class Dispatch:
    """One micro-batch's way through a layer's experts. No token is dropped.

    Call `send`, then `receive` and `send_back` for each of the `waves`, and then `combine`.
    """

    waves: list[Wave]

    def __init__(
        self, experts: int, ep: Group, combine: Callable[..., Tensor], most_waves: int = WAVES
    ) -> None:
        """`combine` is a kernel of `kernels.combining`."""
        self._experts, self._ep, self._combine = experts, ep, combine
        here = experts // ep.size
        self._wave_count = min(most_waves, here)
        self._message_count = here if here <= _MOST_MESSAGES else self._wave_count
        kind = _Trip if ep.size == 1 else _RemoteTrip
        self._forward, self._backward, self._repeat = kind(ep), kind(ep), kind(ep)
        self._to_resend: Tensor | None = None

    def send(
        self, x: Tensor, choices: Tensor, weights: Tensor, *, resends: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return a ticket, and the routing weights of all the rows that this rank will receive.

        `x` is [tokens, hidden]; `choices` and `weights` are [tokens, top_k]. With `resends`, the
        backward pass sends `x` once more, for `receive_again`.
        """
        ep, counts = self._ep, count_choices(choices, self._experts)
        order = by_expert = choices.flatten().argsort(stable=True)
        if ep.size > 1:
            arriving = ep.exchange(counts).view(ep.size, -1)
            read_counts = _start_reading(torch.stack([counts.view_as(arriving), arriving]))
            here = arriving.shape[1]
            messages = choices.flatten() % here * self._message_count // here
            order = (messages * self._experts + choices.flatten()).argsort(stable=True)
        self._token_of_row = order // choices.shape[1]
        self._rows_of_token = _inverse(order).view_as(choices)
        self._forward.load(self._spread(x.detach()))
        weights = _permute(weights.flatten(), by_expert)
        if ep.size == 1:
            self.waves = [Wave(0, len(order), counts)]
        else:
            # The host waits only now, so that the device has the work above to do meanwhile.
            sent, received = read_counts()
            weights = self._exchange(weights, sent, received)
            self.waves = self._plan_waves(sent, received, arriving)
        for wave in self.waves:
            self._forward.start(wave)
        if ep.size > 1:
            weights = _permute(weights, _sorting_by_expert(arriving, len(weights)))
        self._to_resend = x.detach() if resends else None
        return with_backward(x, _ticket, lambda _: self._collect(self._backward)), weights

    def receive(self, ticket: Tensor, wave: Wave) -> Tensor:
        """Return the wave's rows, sorted by expert."""
        return with_backward(
            ticket,
            lambda _: self._forward.receive(wave),
            lambda grad: self._backward.send_back(grad, wave),
        )

    def receive_again(self, wave: Wave) -> Tensor:
        return self._repeat.receive(wave)

    def send_back(self, outputs: Tensor, wave: Wave) -> Tensor:
        """Return a ticket."""
        return with_backward(
            outputs,
            lambda outputs: self._forward.send_back(outputs, wave),
            lambda _: self._backward.receive(wave),
        )

    def combine(self, tickets: Tensor) -> Tensor:
        """Return the sum of each token's outputs, given all the waves' tickets joined."""
        return with_backward(tickets, lambda _: self._collect(self._forward), self._send_gradient)

    def _spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self._token_of_row)

    def _collect(self, trip: "_Trip") -> Tensor:
        return self._combine(self._rows_of_token, trip.returned())

    def _send_gradient(self, grad: Tensor) -> Tensor:
        first, *others = reversed(self.waves)
        trips = [self._backward]
        self._backward.load(self._spread(grad))
        self._backward.start(first)
        if self._to_resend is not None:
            self._repeat.load(self._spread(self._to_resend))
            self._repeat.start(first)
            trips, self._to_resend = [*trips, self._repeat], None
        for wave in others:
            for trip in trips:
                trip.start(wave)
        return _ticket(grad)

    def _exchange(self, x: Tensor, sent: list[list[int]], received: list[list[int]]) -> Tensor:
        out, back, exchange = (
            list(map(sum, sent)),
            list(map(sum, received)),
            self._ep.exchange_uneven,
        )
        return with_backward(x, lambda x: exchange(x, out, back), lambda x: exchange(x, back, out))

    def _plan_waves(
        self, sent: list[list[int]], received: list[list[int]], arriving: Tensor
    ) -> list[Wave]:
        """The three hold numbers of rows, by rank and by that rank's or this rank's expert."""
        experts = _edges(arriving.shape[1], self._message_count)
        totals, sizes = arriving.sum(0), list(map(sum, zip(*received, strict=True)))
        waves: list[Wave] = []
        home = 0
        for first, last in pairwise(_edges(self._message_count, self._wave_count)):
            messages, away = [], 0
            for start, stop in pairwise(experts[first : last + 1]):
                out, back = ([sum(row[start:stop]) for row in rows] for rows in (sent, received))
                places = slice(home, home := home + sum(out)), slice(away, away := away + sum(back))
                messages.append(_Message(*places, out, back))
            mine = slice(experts[first], experts[last])
            is_sorted = len(messages) == len(sizes[mine])
            order = None if is_sorted else _sorting_by_expert(arriving[:, mine], away)
            waves.append(Wave(len(waves), away, totals[mine], sizes[mine], messages, order))
        return waves


class _Trip:
    """Rows on their way to the experts and back. It lets go of each tensor as soon as it can."""

    def __init__(self, ep: Group) -> None:
        self._ep = ep
        self._rows: Any = None

    def load(self, rows: Tensor) -> None:
        self._rows = rows

    def start(self, wave: Wave) -> None:
        pass

    def receive(self, wave: Wave) -> Tensor:
        return self.returned()

    def send_back(self, rows: Tensor, wave: Wave) -> Tensor:
        self._rows = rows
        return _ticket(rows)

    def returned(self) -> Tensor:
        rows, self._rows = self._rows, None
        return rows


class _RemoteTrip(_Trip):
    def load(self, rows: Tensor) -> None:
        self._rows, self._shape = rows, rows.shape
        self._arriving: dict[int, tuple[Tensor, list[Any]]] = {}
        self._returning: list[Any] = []

    def start(self, wave: Wave) -> None:
        rows = self._rows.new_empty(wave.rows, self._shape[1])
        requests = [
            self._ep.start_exchange(self._rows[m.home], m.sent, rows[m.away], m.received)
            for m in wave.messages
        ]
        self._arriving[wave.number] = rows, requests

    def receive(self, wave: Wave) -> Tensor:
        if not self._returning:  # Every wave has started by now.
            self._rows = None
        rows, requests = self._arriving.pop(wave.number)
        for request in requests:
            request.wait()
        return rows if wave.order is None else rows.index_select(0, wave.order)

    def send_back(self, rows: Tensor, wave: Wave) -> Tensor:
        if self._rows is None:
            self._rows = rows.new_empty(self._shape)
        rows = rows.detach().contiguous() if wave.order is None else _unpermute(rows, wave.order)
        self._returning += [
            self._ep.start_exchange(rows[m.away], m.received, self._rows[m.home], m.sent)
            for m in wave.messages
        ]
        return _ticket(rows)

    def returned(self) -> Tensor:
        while self._returning:
            self._returning.pop().wait()
        return super().returned()


def _ticket(like: Tensor) -> Tensor:
    return like.new_empty(0)


def _edges(count: int, parts: int) -> list[int]:
    """Item i falls into part i * parts // count."""
    return [-(-part * count // parts) for part in range(parts + 1)]


def _sorting_by_expert(counts: Tensor, rows: int) -> Tensor:
    """Return the order that sorts rows which lie by rank. `counts` is [ranks, experts]."""
    experts = torch.arange(counts.shape[1], device=counts.device).repeat(len(counts))
    return experts.repeat_interleave(counts.flatten(), output_size=rows).argsort(stable=True)


def _inverse(order: Tensor) -> Tensor:
    return _unpermute(torch.arange(len(order), device=order.device), order)


def _unpermute(x: Tensor, order: Tensor) -> Tensor:
    return x.new_empty(x.shape).index_copy_(0, order, x)


def _permute(x: Tensor, order: Tensor) -> Tensor:
    return with_backward(x, lambda x: x.index_select(0, order), lambda x: _unpermute(x, order))


def _start_reading(tensor: Tensor) -> Callable[[], list]:
    """Return a call that waits for the tensor's values, and not for work that was queued later."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> list:
        copied.synchronize()
        return copy.tolist()

    return read
