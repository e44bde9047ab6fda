"""The slow imports that every rank needs. Local ranks are forked from a process that did them."""

import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401
import transformers.modeling_rope_utils
import transformers.models.auto.tokenization_auto  # noqa: F401

import plait.train.run  # noqa: F401
