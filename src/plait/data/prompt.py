"""What a model is given to answer."""

from __future__ import annotations

import datetime
from dataclasses import replace
from typing import TYPE_CHECKING

from plait.batch import Example
from plait.data.conversation import Conversation, Message
from plait.data.media.placing import Placer
from plait.data.records import BadRow
from plait.data.template import ChatTemplate
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def prompt_example(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], placer: Placer | None = None
) -> Example:
    """The conversation so far and the header of the next answer."""
    conversation = Conversation(list(messages))
    placer = placer if conversation.has_media else None
    template = ChatTemplate(
        tokenizer, datetime.date.today(), placer.format.placeholders if placer else None
    )
    try:
        media = placer.gather(conversation, "", "The conversation", {}) if placer else []
        text = template.text(conversation.messages, prompt=True)
        text = placer.expand(text, [], media)[0] if placer else text
    except BadRow as error:
        raise UserError(f"Cannot render the conversation: {error}.") from None
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    example = Example.of(ids, weights=0)
    if placer is None:
        return example
    placed = placer.find(ids, media)
    found = (item.as_media(example.tokens, span, placer.format) for item, span in placed)
    return replace(example, media=tuple(found))
