"""Which checkpoint a run continues from."""

from dataclasses import dataclass
from pathlib import Path

from plait.checkpoint import folders
from plait.checkpoint.checksums import find_damage
from plait.checkpoint.files import read_json
from plait.config import Config
from plait.errors import UserError
from plait.parallel.world import World
from plait.train.passes import DEFAULT_MICROBATCH_TOKENS
from plait.train.state import RunState, load_state

_SOURCE_FLAGS = ("model", "model_revision", "adapters")


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None
    state: RunState
    damaged: dict[Path, str]  # the later checkpoints that were passed over, and why


def apply_finetune(config: Config) -> tuple[Config, list[str]]:
    """Says with Plait's flags what --finetune asks for, with a note if that changes any.

    It speaks of a checkpoint that the user names, never of those that the run goes on to write.
    """
    given = config.resume_from_checkpoint
    if config.finetune and given is not None and not is_own(Path(given), config):
        config = config.replace(model=given, model_revision=None, adapters=[])
        config = config.replace(from_scratch=False, resume_from_checkpoint=None)
        return config, [f"--finetune true: only the weights of {given} are used"]
    named = Path(config.adapters[0] if config.adapters else config.model)
    if config.finetune is False and given is None and folders.has_state(named):
        earlier = read_json(named / "args.json")
        source = {name: earlier.get(name) for name in _SOURCE_FLAGS}
        config = config.replace(**source, resume_from_checkpoint=named)
        return config, [f"--finetune false: this is the run that wrote {named}"]
    return config, []


def is_own(checkpoint: Path, config: Config) -> bool:
    return checkpoint.absolute().parent.resolve() == Path(config.output_dir).resolve()


def find_start(world: World, config: Config) -> Start:
    """The most advanced checkpoint whose files are whole. Nothing on disk is changed."""
    checkpoint, damaged = None, {}
    for candidate in world.from_main(lambda: _candidates(config)):
        if (damage := find_damage(candidate, world)) is None:
            checkpoint = candidate
            break
        damaged[candidate] = damage
    if damaged and checkpoint is None:
        raise UserError(
            "There is no whole checkpoint to continue from:\n"
            + "".join(f"  {damage}\n" for damage in damaged.values())
            + "Restore the files, name another checkpoint with --resume_from_checkpoint, or start "
            "again in another --output_dir."
        )
    return Start(checkpoint, world.from_main(lambda: _state_at(checkpoint, config)), damaged)


def with_its_microbatches(start: Start, config: Config, device: str) -> Config:
    """Keep a resumed run's micro-batches, if dropout's masks or FP8's scales follow them."""
    rates = config.attention_dropout, config.hidden_dropout, config.lora_dropout
    is_given = config.micro_batch_size or config.micro_batch_tokens
    if start.checkpoint is None or is_given or not (any(rates) or config.fp8_format):
        return config
    earlier = read_json(start.checkpoint / "args.json")
    if earlier.get("micro_batch_size"):
        return config
    # A checkpoint that names no size was trained with the fixed one.
    tokens = earlier.get("micro_batch_tokens") or DEFAULT_MICROBATCH_TOKENS[device]
    return config.replace(micro_batch_tokens=tokens)


def choose_optimizer_state(start: Start, config: Config) -> bool:
    """Whether to load the checkpoint's. Going without changes the result, so it must be asked."""
    assert start.checkpoint is not None
    if not (start.state.has_optimizer or config.no_load_optim):
        raise UserError(
            f"{start.checkpoint} was saved with --no_save_optim true, so the run cannot continue "
            "exactly. Add --no_load_optim true to continue from its weights, step and place in "
            "the data with a new optimizer."
        )
    is_named = _origin(config) == str(start.checkpoint.resolve())
    return start.state.has_optimizer and not (config.no_load_optim and is_named)


def _origin(config: Config) -> str | None:
    return config.resume_from_checkpoint and str(Path(config.resume_from_checkpoint).resolve())


def _state_at(checkpoint: Path | None, config: Config) -> RunState:
    state = RunState() if checkpoint is None else load_state(checkpoint)
    state.origin = _origin(config) or state.origin
    for path in folders.list_checkpoints(Path(config.output_dir)):
        if folders.step_of(path) > state.step and not folders.has_state(path):
            raise UserError(
                f"{path} has no resume state of Plait's, and this run could overwrite it. "
                "Choose another --output_dir."
            )
    return state


def _candidates(config: Config) -> list[Path]:
    """In order of preference."""
    own = filter(folders.has_state, reversed(folders.list_checkpoints(Path(config.output_dir))))
    states = {path: _peek(path) for path in own}
    if config.resume_from_checkpoint is None:
        return list(states)

    given = Path(config.resume_from_checkpoint)
    named = _peek(given)
    # When the same command is run again, its own checkpoints are further on.
    if named is None or is_own(given, config):
        later = [path for path, s in states.items() if s and s.origin == _origin(config)]
    elif any(state and state.run_id != named.run_id for state in states.values()):
        raise UserError(
            f"{config.output_dir} holds another run than {given}. Choose another --output_dir."
        )
    else:
        later = list(states)
    if named is not None:
        unreadable = [path for path, state in states.items() if state is None]
        later = [p for p in states if p in later + unreadable and folders.step_of(p) > named.step]
    if folders.has_state(given):
        return [*later, given]
    if not later:
        inside = folders.list_checkpoints(given)
        hint = f"Did you mean {inside[-1]}?" if inside else "To start from weights, use --model."
        raise UserError(f"--resume_from_checkpoint {given} is not a checkpoint of Plait's. {hint}")
    return later


def _peek(checkpoint: Path) -> RunState | None:
    """Unverified. None if it cannot be read, which the checksums will explain."""
    try:
        return load_state(checkpoint)
    except folders.NewerFormat:
        raise
    except UserError:
        return None
