"""The experts that a row's tokens are to use, as a rollout engine recorded them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.data.records import BadRow


@dataclass(frozen=True)
class RouteShape:
    layers: int  # dense ones too, whose entries are not read
    top_k: int
    experts: int
    expert_layers: tuple[int, ...]

    def checked(self, given: Any, tokens: int) -> NDArray[np.int16]:
        if given is None:
            raise BadRow(
                "--router_replay_mode R3 needs `input_ids` and `routed_experts` in each row"
            )
        try:
            routes = np.array(given)
        except ValueError:
            routes = np.array([])
        if routes.shape == (tokens - 1, self.layers, self.top_k):
            # Generation never runs its last token, which predicts nothing here either.
            routes = np.concatenate([routes, routes[-1:]])
        if routes.shape != (tokens, self.layers, self.top_k) or routes.dtype.kind != "i":
            raise BadRow(
                f"`routed_experts` must be whole numbers of the shape [{tokens} tokens, "
                f"{self.layers} layers, {self.top_k} experts a token]"
            )
        used = routes[:, self.expert_layers]
        if used.min() < 0 or used.max() >= self.experts:
            raise BadRow(f"`routed_experts` must name experts from 0 to {self.experts - 1}")
        return routes.astype(np.int16)
