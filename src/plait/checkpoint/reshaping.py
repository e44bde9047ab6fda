"""Changes to a model's shape before training: another head, or a larger vocabulary."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from plait.checkpoint.new_tokens import with_new_rows
from plait.checkpoint.weights import LinkedTensors, Stored
from plait.models.blueprint import EMBEDDING, SCORE
from plait.models.names import Link
from plait.models.spec import ModelSpec

if TYPE_CHECKING:
    from plait.checkpoint.source import ModelSource

# PEFT's own files do not say how the base model's config must change.
ADAPTER_FILE = "model_changes.json"
CLASSIFIER_SUFFIX = "ForSequenceClassification"


def with_head_of(spec: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    """The head that the config's class has."""
    if not any(name.endswith(CLASSIFIER_SUFFIX) for name in config.get("architectures") or ()):
        return spec
    scores = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    return replace(spec, head="scores", scores=scores, tied=False)


def changed(
    source: ModelSource, changes: dict[str, Any], new_ids: Collection[int] = ()
) -> ModelSource:
    """With these config keys. New labels get a new head, and new tokens new rows."""
    config, old = source.config | changes, source.blueprint.spec
    if old.vision is not None:  # transformers reads these keys from the language model's own part
        inner = {key: changes[key] for key in ("vocab_size", "pad_token_id") if key in changes}
        config["text_config"] = config.get("text_config", {}) | inner
    spec = replace(with_head_of(old, config), vocab_size=changes.get("vocab_size", old.vocab_size))
    stored = source.stored
    if spec.vocab_size != old.vocab_size or new_ids:
        stored = with_new_rows(stored, source.links, spec.vocab_size, new_ids)
    if config.get("id2label") != source.config.get("id2label"):
        stored = {name: tensor for name, tensor in stored.items() if name != SCORE}
    source = replace(source, config=config, changes=source.changes | changes)
    return _rebuilt(source, spec, stored)


def without_head(source: ModelSource) -> ModelSource:
    """The head's stored weights are only carried along."""
    spec = replace(source.blueprint.spec, head="none", tied=False)
    return _rebuilt(source, spec, source.stored)


def _rebuilt(source: ModelSource, spec: ModelSpec, stored: Stored) -> ModelSource:
    blueprint = replace(source.blueprint, spec=spec)
    links = [link for link in source.links if link.parts[0] in blueprint.parameters]
    if spec.head == "scores" and all(link.parts != (SCORE,) for link in links):
        links.append(Link(SCORE, (SCORE,)))
    base = None
    if source.base is not None:
        found = [link for link in links if link.name in stored]
        # A head that an adapter untied is still read from the stored embedding.
        embedding = next(link for link in found if link.parts == (EMBEDDING,))
        untied = [link for link in links if link.parts == ("head.weight",) and link not in found]
        found += [replace(link, name=embedding.name) for link in untied]
        base = LinkedTensors(stored, found, blueprint.shapes)
    return replace(source, blueprint=blueprint, stored=stored, links=links, base=base)
