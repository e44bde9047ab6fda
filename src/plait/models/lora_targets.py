"""Which modules the names in LoRA's flags select."""

import re
from collections.abc import Sequence

from plait.errors import UserError, did_you_mean
from plait.models.names import Link

# What files, and so users, call the experts' two tensors.
EXPERT_ALIASES = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3", "input_linear"),
    "down_proj": ("w2", "output_linear"),
}
_FUSED_PAIRS = (("gate_proj", "up_proj"), ("w1", "w3"))


def _spellings(link: Link) -> list[str]:
    owner, _, last = link.name.rpartition(".")
    aliases = EXPERT_ALIASES[last] if link.is_experts else ()
    return [link.name, *(f"{owner}.{alias}" for alias in aliases)]


def match_targets(linears: Sequence[Link], names: Sequence[str], regex: str | None) -> list[Link]:
    """Choose as PEFT does, but refuse a name that matches nothing."""
    if regex is not None:
        matched = [
            link for link in linears if any(re.fullmatch(regex, name) for name in _spellings(link))
        ]
        if matched:
            return matched
        raise UserError(
            f"--target_regex {regex} matches no linear layer's whole name, such as "
            f"{linears[0].name}."
        )

    def matches(link: Link, name: str) -> bool:
        return name == "all-linear" or any(
            f".{known}".endswith(f".{name}") for known in _spellings(link)
        )

    for name in names:
        if not any(matches(link, name) for link in linears):
            raise UserError(
                f"--target_modules {name} matches no linear layer.{_known(name, linears)} "
                "To train the embedding, the head or a norm, use --modules_to_save."
            )
    for pair in _FUSED_PAIRS:
        given = [name for name in pair if name in names and "all-linear" not in names]
        if len(given) == 1 and any(link.is_experts and matches(link, given[0]) for link in linears):
            raise UserError(
                f"--target_modules: experts adapt {pair[0]} and {pair[1]} together. Name both."
            )
    return [link for link in linears if any(matches(link, name) for name in names)]


def match_saved(modules: Sequence[Link], names: Sequence[str]) -> list[Link]:
    """As in PEFT, a name selects each module whose name ends with it, with all its children."""

    def matches(link: Link, name: str) -> bool:
        return f"{name}." in f"{link.name}."

    for name in names:
        if not any(matches(link, name) for link in modules):
            raise UserError(f"--modules_to_save {name} matches no module.{_known(name, modules)}")
    for link in modules:
        if link.is_experts and any(matches(link, name) for name in names):
            raise UserError(f"--modules_to_save cannot hold experts, such as {link.name}.")
    saved = {link.parts for link in modules if any(matches(link, name) for name in names)}
    return [link for link in modules if link.parts in saved]  # a tied matrix under both its names


def _known(name: str, links: Sequence[Link]) -> str:
    known = sorted({link.name.rpartition(".")[2] for link in links})
    return f"{did_you_mean(name, known)} This model has {', '.join(known)}."
