"""The `plait` command. Each subcommand imports torch only once its flags are known to be good."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from plait.errors import Interrupted, PlaitError, Stopped, UserError, did_you_mean

# name: (module, summary)
COMMANDS = {
    "sft": ("train", "fine-tune a model on conversations or instructions"),
    "pt": ("train", "pre-train a model on plain text"),
    "dpo": ("train", "tune a model towards chosen answers and away from rejected ones"),
    "eval": ("evaluate", "measure the loss of a model or checkpoint on a data set"),
    "chat": ("chat", "talk to a model or checkpoint"),
    "export": ("export", "write a checkpoint as a plain model, or merge its adapter"),
    "data": ("data", "show what training would see"),
    "shards": ("shards", "write image-text rows as Energon shards"),
    "plan": ("plan", "estimate memory, and list the layouts that fit, before launch"),
    "verify": ("verify", "run a config on its layout and on one process, and compare"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except PlaitError as error:
        if str(error):
            print(f"plait: error: {error}", file=sys.stderr)
        return error.exit_code
    except Stopped as stop:
        return stop.code
    except KeyboardInterrupt as interrupt:
        print("plait: interrupted", file=sys.stderr)
        return interrupt.exit_code if isinstance(interrupt, Interrupted) else 130


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: plait COMMAND [CONFIG.yaml] [--flag value ...]\n")
        for name, (_, summary) in COMMANDS.items():
            print(f"  {name:<8}{summary}")
        print("\n`plait COMMAND --help` lists a command's flags.")
        return 0 if arguments else UserError.exit_code
    command, *flags = arguments
    if command == "--version":
        print(f"plait {version('plait')}")
        return 0
    if command not in COMMANDS:
        hint = did_you_mean(command, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UserError(f"Unknown command {command!r}.{hint}")
    return int(import_module(f"plait.cli.{COMMANDS[command][0]}").run(command, flags))
