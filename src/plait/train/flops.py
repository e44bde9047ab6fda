"""The useful floating-point operations of a training step."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from plait.batch import Sample
from plait.models.blueprint import MTP, VISION, Blueprint


class FlopCounter:
    """The language model's products. Recomputation, filler and extra passes do not count."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._spec = spec = blueprint.spec
        self._forward = cache(spec.flops)
        self._head = 2 * spec.hidden_size * spec.vocab_size * (spec.head == "tokens")
        sizes = {
            name: math.prod(shape)
            for name, shape in blueprint.shapes.items()
            if not name.startswith(VISION)
        }
        # The backward pass has one product for a matrix's input, and one more if it is trained.
        self._trained_share = sum(sizes.get(n, 0) for n in blueprint.trained) / sum(sizes.values())
        self._is_crossed = not all(name.startswith(MTP) for name in blueprint.trained)

    def __call__(self, samples: Sequence[Sample]) -> float:
        examples = [example for sample in samples for example in sample]
        return sum(self.of_document(len(e), int(np.count_nonzero(e.weights))) for e in examples)

    def of_document(self, length: int, targets: int) -> float:
        unused_head = (length - targets) * self._head * (1 + self._spec.mtp_depth)
        products = length * self._forward(1) - unused_head
        attention = self._forward(length) - length * self._forward(1)
        if not self._is_crossed:
            return (1 + 2 * self._trained_share) * (products + attention)
        return (2 + self._trained_share) * products + 3 * attention
