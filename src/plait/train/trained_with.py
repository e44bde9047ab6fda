"""Settings that a checkpoint brings along to evaluation and chat."""

from typing import TypeVar

from plait.checkpoint.files import read_json
from plait.checkpoint.source import ModelSource
from plait.config import ChatConfig, EvalConfig

C = TypeVar("C", ChatConfig, EvalConfig)

# They shape the prompts that the model learned from, and say which heads and loss it has.
_ADOPTED = (
    *("system", "stage", "mtp_num_layers", "mtp_shared_weights", "max_pixels"),
    *("task_type", "loss_type", "infonce_temperature", "beta", "ref_model"),
)


def adopt_training_settings(config: C, source: ModelSource) -> tuple[C, list[str]]:
    """Fill in the flags that the user left out, with a note for each."""
    path = source.tuned_folder / "args.json"
    trained = read_json(path) if path.exists() else {}
    if source.blueprint.spec.head == "scores":
        trained.setdefault("task_type", "seq_cls")
    if trained.get("stage") == "dpo":
        if source.adapter is None:
            trained["ref_model"] = trained.get("ref_model") or trained.get("model")
        if isinstance(config, ChatConfig) or "stage" in config.model_fields_set:
            trained |= dict.fromkeys(("stage", "loss_type", "beta", "ref_model"))
    if "task_type" in config.model_fields_set and config.model_dump()["task_type"] != trained.get(
        "task_type"
    ):
        trained["loss_type"] = None
    adopted = {
        name: trained[name]
        for name in _ADOPTED
        if name in type(config).model_fields.keys() - config.model_fields_set
        and trained.get(name) not in (None, getattr(config, name))
    }
    notes = [f"--{name} {value!r}, as in training" for name, value in adopted.items()]
    return config.replace(**adopted), notes
