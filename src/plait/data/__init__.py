"""From files to global batches: read, render, tokenise, pack and order.

Nothing here knows of ranks. Every rank sees the same batches and takes its share.
"""

from plait.data.prepare import Data, prepare_data
from plait.data.schedule import Batch
from plait.data.tokenizer import (
    chat_template_to_export,
    end_of_turn_tokens,
    load_tokenizer,
    prompt_tokens,
)

__all__ = [
    "Batch",
    "Data",
    "chat_template_to_export",
    "end_of_turn_tokens",
    "load_tokenizer",
    "prepare_data",
    "prompt_tokens",
]
