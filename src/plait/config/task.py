"""Flags that choose what the model learns to do."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import model_validator

from plait.config.base import PathText, Settings, TextList, setting

Task = Literal["causal_lm", "dpo", "seq_cls", "embedding", "reranker", "reward"]
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

# Each task's losses. The first is its default.
_LOSSES = {
    "dpo": ("sigmoid", "ipo"),
    "embedding": ("infonce",),
    "reranker": ("pointwise_reranker", "listwise_reranker"),
}
_CLASSIFIER = ("task_type", "seq_cls")
_DPO = ("stage", "dpo")


class TaskSettings(Settings):
    topic = "task"

    task_type: Literal["causal_lm", "seq_cls", "embedding", "reranker", "reward"] = setting(
        "causal_lm", "predict tokens, labels, embeddings, relevance or a reward"
    )
    num_labels: int | None = setting(
        None, "the classifier's outputs; unset, from the data", ge=1, needs=_CLASSIFIER
    )
    problem_type: ProblemType | None = setting(
        None, "the kind of classifier; unset, from the labels", needs=_CLASSIFIER
    )
    loss_type: (
        Literal["sigmoid", "ipo", "infonce", "pointwise_reranker", "listwise_reranker"] | None
    ) = setting(None, "unset, sigmoid for DPO, infonce for embeddings, pointwise for rerankers")
    infonce_temperature: float = setting(
        0.1, "divides the cosine similarities", gt=0, needs=("task_type", "embedding")
    )
    beta: float = setting(0.1, "how firmly DPO holds to its reference", gt=0, needs=_DPO)
    ref_model: PathText | None = setting(
        None,
        "DPO's reference; unset, --model without any adapter",
        defines_run=False,  # its files' fingerprint does
        needs=_DPO,
    )
    new_special_tokens: TextList = setting(
        [], "tokens to add to the tokenizer, or .txt files with one on each line"
    )

    @property
    def task(self) -> Task:
        return "dpo" if getattr(self, "stage", None) == "dpo" else self.task_type

    @property
    def loss(self) -> str | None:
        return self.loss_type or _LOSSES.get(self.task, (None,))[0]

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.task_type != "causal_lm" and getattr(self, "stage", "sft") != "sft":
            raise ValueError(f"--task_type {self.task_type} goes with `plait sft`.")
        if self.loss_type is not None and self.loss_type not in _LOSSES.get(self.task, ()):
            task = next(task for task, losses in _LOSSES.items() if self.loss_type in losses)
            place = "`plait dpo`" if task == "dpo" else f"--task_type {task}"
            raise ValueError(f"--loss_type {self.loss_type} goes with {place}.")
        if self.task != "causal_lm":
            for flag, is_given in (
                ("--mtp_num_layers", getattr(self, "mtp_num_layers", None)),
                ("--router_replay_mode R3", getattr(self, "router_replay_mode", None) == "R3"),
                ("--truncation_strategy split", getattr(self, "truncation_strategy", 0) == "split"),
            ):
                if is_given:
                    raise ValueError(f"{flag} is for next-token training, not for {self.task}.")
        return self

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        if self.task not in ("causal_lm", "dpo") and getattr(self, "loss_scale", 0) != "default":
            yield f"--loss_scale has no effect with --task_type {self.task_type}."
