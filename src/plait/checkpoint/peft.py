"""LoRA adapters in PEFT's format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from plait.checkpoint.files import list_tensors, read_json
from plait.checkpoint.mtp import ADAPTER_FILE
from plait.checkpoint.weights import LinkedTensors, Stored, tied_copies_differ
from plait.errors import UserError
from plait.models.blueprint import EMBEDDING, Blueprint
from plait.models.lora import LoraPlan
from plait.models.lora_targets import EXPERT_ALIASES
from plait.models.names import Link, tensors_of
from plait.parallel.sharding import Box, TensorSource

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."

# Settings that change what an adapter computes, unless they are empty or false.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
)
# Ways to start an adapter that also change the base weights, which the files do not record.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def in_peft_files(links: Sequence[Link]) -> list[Link]:
    return [replace(link, name=_PREFIX + link.name) for link in links]


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    stored: Stored
    mtp_heads: Stored

    @classmethod
    def open(cls, folder: Path) -> "Adapter":
        path = folder / CONFIG_FILE
        config = read_json(path)
        if config.get("peft_type") != "LORA":
            raise UserError(f"{path}: peft_type is {config.get('peft_type')}, and not LORA.")
        refused = [key for key in _UNSUPPORTED if config.get(key)]
        if config.get("bias", "none") != "none":
            refused.append("bias")
        if str(config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_STARTS):
            refused.append("init_lora_weights")
        if refused:
            raise UserError(
                f"{path}: {refused[0]} {config[refused[0]]} is not supported. "
                "Merge the adapter with PEFT, and give the result as --model."
            )
        for key in ("r", "lora_alpha"):
            if not isinstance(config.get(key), int | float) or config[key] <= 0:
                raise UserError(f"{path}: expected a positive number for {key}.")
        weights = next((name for name in WEIGHT_FILES if (folder / name).exists()), WEIGHT_FILES[0])
        heads = list_tensors(folder / ADAPTER_FILE) if (folder / ADAPTER_FILE).exists() else {}
        return cls(folder, config, list_tensors(folder / weights), heads)

    def fit(self, base: Blueprint, dropout: float) -> Blueprint:
        """The base model with this adapter. Its tensors say which modules it covers."""

        def is_stored(link: Link) -> bool:
            return _PREFIX + link.name in self.stored

        if base.spec.tied:
            # PEFT trains separate copies of a tied matrix, unless told otherwise.
            tied = [link for link in base.model_tensors if link.parts == (EMBEDDING,)]
            copies = in_peft_files([link for link in tied if is_stored(link)])
            if len(copies) == 1 or tied_copies_differ(self.stored, copies):
                base = base.untied()
        plan = LoraPlan(
            rank=self.config["r"],
            alpha=self.config["lora_alpha"],
            rslora=bool(self.config.get("use_rslora")),
            dropout=dropout,
            targets=tuple(filter(self._adapts, base.linears)),
            saved=tuple(
                link
                for link in base.modules
                if any(map(is_stored, tensors_of([link], base.parameters)))
            ),
        )
        blueprint = base.with_lora(plan)
        expected = {link.name for link in in_peft_files(blueprint.adapter_tensors)}
        if unknown := sorted(self.stored.keys() - expected):
            raise UserError(
                f"{self.folder}: {unknown[0]} fits no linear layer or module of the model. "
                "Check --model; LoRA on the embedding, the head or a router is not supported."
            )
        if missing := sorted(expected - self.stored.keys()):
            raise UserError(f"{self.folder}: the adapter lacks {missing[0]}.")
        return blueprint

    def _adapts(self, linear: Link) -> bool:
        if not linear.is_experts:
            return f"{_PREFIX}{linear.name}.lora_A.weight" in self.stored
        # The experts' tensors do not say which matrix they belong to.
        names = self.config.get("target_parameters") or ()
        return any(f".{linear.name}".endswith(f".{name}") for name in names)

    def tensors(self, blueprint: Blueprint) -> LinkedTensors:
        return LinkedTensors(
            self.stored, in_peft_files(blueprint.adapter_tensors), blueprint.shapes
        )


def adapter_config(blueprint: Blueprint, base_name: str, revision: str | None) -> dict[str, Any]:
    plan = blueprint.lora
    assert plan is not None
    experts = [link.name for link in plan.targets if link.is_experts]
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if blueprint.spec.head == "scores" else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": plan.rank,
        "lora_alpha": int(plan.alpha) if plan.alpha == int(plan.alpha) else plan.alpha,
        "lora_dropout": 0.0 if experts else plan.dropout,  # PEFT refuses it on experts
        "use_rslora": plan.rslora,
        "target_modules": _target_modules(blueprint, plan),
        "target_parameters": experts or None,
        "modules_to_save": [link.name for link in plan.saved] or None,
        "fan_in_fan_out": any(link.arrangement == "transposed" for link in plan.targets),
        "bias": "none",
        "inference_mode": True,
    }
    if blueprint.spec.tied and EMBEDDING in blueprint.trained:
        config["ensure_weight_tying"] = True
    return config


def _target_modules(blueprint: Blueprint, plan: LoraPlan) -> list[str]:
    """Short names where they select the same modules, since serving tools expect them."""
    targets = {link.name for link in plan.targets if not link.is_experts}
    unsafe = {
        link.name.rpartition(".")[2] for link in blueprint.modules if link.name not in targets
    }
    if blueprint.spec.router is not None:  # PEFT would take these for the experts' matrices
        unsafe |= {*EXPERT_ALIASES, *EXPERT_ALIASES["gate_up_proj"]}
    short = {name: name.rpartition(".")[2] for name in targets}
    return sorted({name if short[name] in unsafe else short[name] for name in targets})


class MergedWeights:
    """A TensorSource that adds an adapter to copies of the weights, in fp32."""

    def __init__(self, weights: TensorSource, blueprint: Blueprint) -> None:
        assert blueprint.lora is not None
        self._weights, self._plan = weights, blueprint.lora
        self._factors = {
            f"{module}.weight": (f"{target.modules[0]}.lora.a", f"{module}.lora.b")
            for target in self._plan.targets
            for module in target.modules
        }

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def read(self, name: str, box: Box) -> Tensor:
        weight = self._weights.read(name, box)
        if name not in self._factors:
            return weight
        a_name, b_name = self._factors[name]
        *experts, rows, columns = box
        rank = slice(0, self._plan.rank)
        a = self._weights.read(a_name, (*experts, rank, columns)).float()
        b = self._weights.read(b_name, (*experts, rows, rank)).float()
        return weight.float().add(b @ a, alpha=self._plan.scale)
