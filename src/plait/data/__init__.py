"""From files to global batches: read, render, tokenise, pack and order.

Nothing here knows of ranks. Every rank sees the same batches and takes its share.
"""

from plait.data.media.placing import placer_for
from plait.data.prepare import Data, prepare_data
from plait.data.prompt import prompt_example
from plait.data.schedule import Batch
from plait.data.tokenizer import (
    chat_template_to_export,
    end_of_turn_tokens,
    load_tokenizer,
)

__all__ = [
    "Batch",
    "Data",
    "chat_template_to_export",
    "end_of_turn_tokens",
    "load_tokenizer",
    "placer_for",
    "prepare_data",
    "prompt_example",
]
