"""Settings that a checkpoint brings along to evaluation and chat."""

from typing import TypeVar

from plait.checkpoint.files import read_json
from plait.checkpoint.source import ModelSource
from plait.config import ChatConfig, EvalConfig

C = TypeVar("C", ChatConfig, EvalConfig)

# They shape the prompts that the model learned from, and say which heads it has.
_ADOPTED = ("system", "stage", "mtp_num_layers", "mtp_shared_weights")


def adopt_training_settings(config: C, source: ModelSource) -> tuple[C, list[str]]:
    """Fill in the flags that the user left out, with a note for each."""
    path = source.tuned_folder / "args.json"
    if not path.exists():
        return config, []
    trained = read_json(path)
    adopted = {
        name: trained[name]
        for name in _ADOPTED
        if name in type(config).model_fields.keys() - config.model_fields_set
        and trained.get(name) not in (None, getattr(config, name))
    }
    notes = [f"--{name} {value!r}, as in training" for name, value in adopted.items()]
    return config.replace(**adopted), notes
