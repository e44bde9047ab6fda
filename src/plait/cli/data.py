"""`plait data`: show what training would see."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plait.cli.settings import read_settings
from plait.config.preview import PreviewConfig
from plait.errors import UserError


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(PreviewConfig, command, flags)

    from plait.data import load_tokenizer, placer_for, prepare_data
    from plait.data.preview import export_indexed, preview
    from plait.terminal import say

    if config.new_special_tokens or config.external_plugins:
        from plait.checkpoint.source import open_model
        from plait.train.tasks import with_new_tokens

        source = with_new_tokens(open_model(config, with_weights=bool(config.adapters)), config)
        spec, tokenizer_folder = source.blueprint.spec, source.tokenizer_folder
        vocab_size, max_positions = spec.vocab_size, spec.max_positions
        config_file, model = source.side_files["config.json"], spec.vision and spec.vision.config
    else:
        config_file, tokenizer_folder = _locate(config)
        model, vocab_size, max_positions = _read_config(config_file)
    tokenizer = load_tokenizer(
        tokenizer_folder,
        trust_remote_code=config.trust_remote_code,
        chat_template=config.chat_template,
    )
    data = prepare_data(
        config,
        tokenizer,
        max_positions=max_positions,
        vocab_size=vocab_size,
        today=datetime.date.today(),
        train=bool(config.dataset or config.output_prefix or not config.val_dataset),
        placer=placer_for(model, config_file.parent, tokenizer, config),
    )
    lines = list(preview(data, tokenizer, config.examples))
    if config.output_prefix is not None:
        lines += export_indexed(data, Path(config.output_prefix), vocab_size)
    say(*lines)
    return 0


def _locate(config: PreviewConfig) -> tuple[Path, Path]:
    """The model's config file and its tokenizer's folder. It need not be of a known family."""
    from plait.checkpoint import hub, peft
    from plait.checkpoint.source import open_model

    patterns = ("config.json", "*processor_config.json", peft.CONFIG_FILE, *hub.TOKENIZER_FILES)
    path = hub.locate("--model", config.model, patterns, config.model_revision)
    config_file = path if path.is_file() else path / "config.json"
    if config.adapters or not config_file.exists():
        source = open_model(config)
        return source.side_files["config.json"], source.tokenizer_folder
    if config.tokenizer is not None:
        return config_file, hub.locate("--tokenizer", config.tokenizer, patterns)
    return config_file, config_file.parent


def _read_config(config_file: Path) -> tuple[Any, int, int]:
    """transformers' config, the vocabulary's size and the context length."""
    from transformers import AutoConfig

    try:
        model = AutoConfig.from_pretrained(config_file, trust_remote_code=False)
        text = model.get_text_config()
        return model, text.vocab_size, getattr(text, "max_position_embeddings", None) or 2**31
    except Exception as error:  # its validators raise many kinds
        cause = " ".join(str(error).split())
        raise UserError(f"{config_file}: not the config of a language model: {cause}") from None
