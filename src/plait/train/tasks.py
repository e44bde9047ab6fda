"""What each task needs: its tokens, its head and its objective."""

import tempfile
from dataclasses import replace
from pathlib import Path

from plait.checkpoint import reshaping
from plait.checkpoint.files import json_bytes, read_bytes
from plait.checkpoint.new_tokens import grown_size
from plait.checkpoint.source import ModelSource, with_tokenizer
from plait.config import Config, EvalConfig
from plait.data import Data, load_tokenizer
from plait.errors import UserError
from plait.objectives.classification import Classification, Labels, Regression
from plait.objectives.language_model import LanguageModelObjective
from plait.objectives.objective import Objective
from plait.objectives.preference import Dpo, Reward
from plait.objectives.retrieval import InfoNce, Reranking
from plait.train.labels import as_config, choose_labels, labels_in

_ONE_SCORE = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def with_new_tokens(source: ModelSource, config: Config | EvalConfig) -> ModelSource:
    tokens = [token for entry in config.new_special_tokens for token in _tokens_in(entry)]
    if not tokens:
        return source
    tokenizer = load_tokenizer(source.tokenizer_folder, trust_remote_code=config.trust_remote_code)
    known = tokenizer.get_vocab()
    tokenizer.add_tokens(tokens, special_tokens=True)
    new_ids = sorted(index for token, index in tokenizer.get_vocab().items() if token not in known)
    if new_ids and (source.adapter is not None or not isinstance(config, Config)):
        raise UserError("--new_special_tokens needs training from a whole model. Merge it first.")

    scratch = tempfile.TemporaryDirectory(prefix="plait-")
    tokenizer.save_pretrained(scratch.name)
    source = replace(with_tokenizer(source, Path(scratch.name)), scratch=scratch)
    old_size = source.blueprint.spec.vocab_size
    size = grown_size(old_size, max(new_ids, default=-1) + 1)
    source = reshaping.changed(source, {"vocab_size": size} if size != old_size else {}, new_ids)
    return replace(source, has_new_tokens=bool(new_ids))


def _tokens_in(entry: str) -> list[str]:
    if not entry.endswith(".txt"):
        return [entry]
    try:
        return read_bytes(Path(entry)).decode("utf-8-sig").split()
    except UnicodeDecodeError:
        raise UserError(f"--new_special_tokens {entry}: not a UTF-8 text file.") from None


def with_head(
    source: ModelSource, config: Config | EvalConfig, data: Data | None, pad_id: int | None
) -> ModelSource:
    spec, task = source.blueprint.spec, config.task
    if task in ("causal_lm", "dpo"):
        if spec.head != "tokens":
            raise UserError(f"{config.model} has a head for scores, not tokens. Give --task_type.")
        return source
    if task == "embedding":
        if source.blueprint.lora and any(
            link.name == "lm_head" for link in source.blueprint.lora.saved
        ):
            raise UserError("The adapter trains the output head. Merge it to train embeddings.")
        length = data.max_length if data else config.max_length or spec.max_positions
        files = _sentence_transformers_files(spec.hidden_size, length)
        return replace(reshaping.without_head(source), added_files=files)

    if spec.head != "scores" and not isinstance(config, Config):
        raise UserError(f"{config.model} has no head for scores to evaluate as {task}.")
    existing = labels_in(source.config) if spec.head == "scores" else None
    changes = _head_changes(config, data, existing)
    if not changes:
        return source
    if source.adapter is not None or not isinstance(config, Config):
        remedy = "Merge the adapter first." if source.adapter else "Check --task_type."
        raise UserError(f"{config.model} was trained for another task or other labels. {remedy}")
    changes["architectures"] = [_classifier_class(source)]
    if _padding_id(source) is None and pad_id is not None:
        changes["pad_token_id"] = pad_id  # without one, transformers scores no batch
    return reshaping.changed(source, changes)


def pooling_notes(source: ModelSource, data: Data) -> list[str]:
    """Plait pools at the last token, and transformers at the last that is not padding."""
    samples = [*data.training, *data.validation][0].samples
    if source.blueprint.spec.head != "scores" or not samples:
        return []
    if samples[0][0].tokens[-1] != _padding_id(source):
        return []
    return [
        "WARNING: rows end with the config's pad_token_id, which transformers would skip when it "
        "scores them. Set another one in the export's config.json."
    ]


def _padding_id(source: ModelSource) -> int | None:
    return source.config.get("text_config", source.config).get("pad_token_id")


def _head_changes(config: Config | EvalConfig, data: Data | None, existing: Labels | None) -> dict:
    if config.task != "seq_cls":
        return {} if existing and len(existing.names) == 1 else dict(_ONE_SCORE)
    if data is None:
        raise UserError("--task_type seq_cls needs --dataset, to know the labels.")
    labels = choose_labels(config, data, existing)
    return {} if labels == existing else as_config(labels)


def _classifier_class(source: ModelSource) -> str:
    from transformers.models.auto import modeling_auto

    model_type = source.blueprint.family.config_type
    if name := modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type):
        return str(name)
    raise UserError(f"transformers has no classifier of the family {model_type} to export to.")


def _sentence_transformers_files(hidden_size: int, max_length: int) -> dict[str, bytes]:
    steps = (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate(steps)
    ]
    pooling = {
        "word_embedding_dimension": hidden_size,
        "pooling_mode_lasttoken": True,
        "pooling_mode_mean_tokens": False,
    }
    return {
        "modules.json": json_bytes(modules),
        "1_Pooling/config.json": json_bytes(pooling),
        "sentence_bert_config.json": json_bytes({"max_seq_length": max_length}),
    }


def objective_for(config: Config | EvalConfig, source: ModelSource, sources: int) -> Objective:
    """`sources` is the number of data sets whose losses are told apart."""
    spec = source.blueprint.spec
    match config.task:
        case "dpo":
            return Dpo(sources, config.beta, is_ipo=config.loss == "ipo")
        case "reward":
            return Reward(sources)
        case "embedding":
            return InfoNce(sources, spec.hidden_size, config.infonce_temperature)
        case "reranker":
            return Reranking(sources, is_listwise=config.loss == "listwise_reranker")
        case "seq_cls":
            labels = labels_in(source.config)
            kind = Regression if labels.problem_type == "regression" else Classification
            return kind(sources, labels)
    mtp_weight = config.mtp_loss_scaling_factor if isinstance(config, Config) else 0.0
    return LanguageModelObjective(sources, spec.mtp_depth, mtp_weight)
