"""A classifier's outputs: from the flags, the model's config and the labels in the data."""

import json
from collections.abc import Iterable
from typing import Any

from plait.config.task import ProblemType, TaskSettings
from plait.data import Data
from plait.errors import UserError
from plait.objectives.classification import Labels

_MOST_IMPLIED_CLASSES = 100_000


def labels_in(config: dict[str, Any]) -> Labels:
    """Those of a classifier's config, read as transformers does."""
    by_index = {int(index): name for index, name in (config.get("id2label") or {}).items()}
    names = tuple(str(by_index[index]) for index in sorted(by_index)) or _unnamed(2)
    default: ProblemType = "regression" if len(names) == 1 else "single_label_classification"
    return Labels(config.get("problem_type") or default, names)


def as_config(labels: Labels) -> dict[str, Any]:
    return {
        "problem_type": labels.problem_type,
        "id2label": {str(index): name for index, name in enumerate(labels.names)},
        "label2id": {name: index for index, name in enumerate(labels.names)},
    }


def choose_labels(settings: TaskSettings, data: Data, existing: Labels | None) -> Labels:
    """A classifier keeps its own labels if they serve. Every label in the data is checked."""
    seen = [json.loads(text) for account in data.training for text in account.tally.labels]
    is_allowed = existing is not None and (
        settings.num_labels in (None, len(existing.names))
        and settings.problem_type in (None, existing.problem_type)
    )
    if existing is not None and is_allowed and _objection(existing, seen) is None:
        labels = existing
    elif not data.training:
        raise UserError("--num_labels or --problem_type differs from the model's own.")
    else:
        is_streamed = any(account.streamed for account in data.training)
        labels = _from_data(settings, seen, is_streamed)
    for account in (*data.training, *data.validation):
        if reason := _objection(labels, map(json.loads, account.tally.labels)):
            raise UserError(f"{account.source.spec}: {reason}")
    return labels


def _objection(labels: Labels, seen: Iterable[Any]) -> str | None:
    try:
        for label in seen:
            labels.target(label)
    except UserError as error:
        return str(error)
    return None


def _from_data(settings: TaskSettings, seen: list[Any], is_streamed: bool) -> Labels:
    lists = [label for label in seen if isinstance(label, list)]
    items = [item for label in seen for item in (label if isinstance(label, list) else [label])]
    kinds = {type(item) for item in items}
    problem: ProblemType = "multi_label_classification" if lists else "single_label_classification"
    if str not in kinds and (float in kinds or settings.num_labels == 1):
        problem = "regression"
    problem = settings.problem_type or problem

    if problem == "regression" or (lists and kinds == {float}):
        return Labels(problem, _unnamed(settings.num_labels or max(map(len, lists), default=1)))
    if is_streamed and (str in kinds or settings.num_labels is None):
        raise UserError(
            "--streaming true cannot know every label beforehand. Number the labels from 0 and "
            "give --num_labels, or leave streaming out."
        )
    if str in kinds or min(items, default=0) < 0 or max(items, default=0) > _MOST_IMPLIED_CLASSES:
        names = tuple(sorted({str(item) for item in items}))
        if settings.num_labels not in (None, len(names)):
            raise UserError(
                f"--num_labels {settings.num_labels}: the data has {len(names)} labels."
            )
    else:
        names = _unnamed(settings.num_labels or max(int(max(items, default=0)) + 1, 2))
    if len(names) < 2 and problem == "single_label_classification":
        raise UserError(f"Every row has the label {names[0]!r}, so there is nothing to tell apart.")
    return Labels(problem, names)


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))
