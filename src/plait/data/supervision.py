"""Which characters of a rendered conversation are learnt, and with what weight."""

import re

from plait.data.conversation import Conversation
from plait.data.render import Rendering

WeightedSpan = tuple[int, int, float]

_EMPTY_THINKING = re.compile(r"\s*(<think>)?\s*</think>\s*")


def learnt_spans(
    conversation: Conversation, rendering: Rendering, loss_scale: str
) -> list[WeightedSpan]:
    """In order. A turn's own weight beats `loss_scale`."""
    first_learnt = 0
    if loss_scale.startswith("last_round"):
        before_last_answer = conversation.messages[: max(rendering.answers, default=0)]
        questions = (n for n, message in enumerate(before_last_answer) if message["role"] == "user")
        first_learnt = max(questions, default=0)

    spans: list[WeightedSpan] = []
    for index, (start, stop) in rendering.answers.items():
        if loss_scale.endswith("ignore_empty_think") and (
            empty := _EMPTY_THINKING.match(rendering.text, start, stop)
        ):
            start = empty.end()
        weight = conversation.weights[index]
        spans.append((start, stop, float(index >= first_learnt) if weight is None else weight))
    if loss_scale == "all":
        spans = _fill_gaps(spans, len(rendering.text))
    return [(start, stop, weight) for start, stop, weight in spans if weight and start < stop]


def has_empty_answer(conversation: Conversation) -> bool:
    """Usually a gap in the data, which would teach the model to say nothing."""
    return any(
        message["role"] == "assistant"
        and weight != 0
        and not (message["content"].strip() or "tool_calls" in message)
        for message, weight in zip(conversation.messages, conversation.weights, strict=True)
    )


def _fill_gaps(spans: list[WeightedSpan], length: int) -> list[WeightedSpan]:
    filled, position = [], 0
    for span in spans:
        filled += [(position, span[0], 1.0), span]
        position = span[1]
    return [*filled, (position, length, 1.0)]
