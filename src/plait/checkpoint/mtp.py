"""MTP heads in a model's folder, and in a file of their own beside an adapter."""

from dataclasses import replace

from plait.checkpoint.weights import Stored, spell_like_files
from plait.errors import UserError
from plait.models.blueprint import EMBEDDING, HEAD, Blueprint
from plait.models.names import Link

# PEFT's own files have no place for heads.
ADAPTER_FILE = "mtp_model.safetensors"


def with_heads(blueprint: Blueprint, depth: int, shared: bool) -> Blueprint:
    return replace(blueprint, spec=replace(blueprint.spec, mtp_depth=depth, mtp_is_shared=shared))


def count_heads(blueprint: Blueprint, stored: Stored) -> int:
    heads, layers = 0, len(blueprint.spec.layers)
    while f"{blueprint.family.mtp_rows(layers, heads)[0].name}.weight" in stored:
        heads += 1
    return heads


def head_links(blueprint: Blueprint, stored: Stored) -> list[Link]:
    """Every head's tensors, under their names in these files, or where new, the family's usual."""
    links: list[Link] = []
    for head, tensors in enumerate(blueprint.mtp_tensors):
        prefix = blueprint.family.mtp_prefix(len(blueprint.spec.layers), head)
        spelt = [link for tensor in tensors for link in spell_like_files(tensor, blueprint, stored)]
        missing = [link.name for link in spelt if link.name not in stored]
        if missing and any(name.startswith(prefix) for name in stored):
            raise UserError(f"The weights hold part of MTP head {head + 1}, and lack {missing[0]}.")
        links += spelt
    return links


def repeated_links(blueprint: Blueprint, stored: Stored) -> list[Link]:
    """Families that store heads as layers repeat the embedding and the output head in each."""
    if not blueprint.family.stores_mtp_as_layers:
        return []
    output = EMBEDDING if blueprint.spec.tied else HEAD
    stored_heads = count_heads(blueprint, stored)
    links = []
    for head in range(blueprint.spec.mtp_heads):
        prefix = blueprint.family.mtp_prefix(len(blueprint.spec.layers), head)
        for name, part in (("embed_tokens.weight", EMBEDDING), ("shared_head.head.weight", output)):
            if head >= stored_heads or prefix + name in stored:
                links.append(Link(prefix + name, (part,)))
    return links
