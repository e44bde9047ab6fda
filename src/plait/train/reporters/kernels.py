"""Prints the kernel table."""

from plait.kernels.table import KernelTable
from plait.parallel.world import World
from plait.terminal import note, say


def report_kernels(world: World, table: KernelTable, *, failures_only: bool = False) -> None:
    """All ranks call this together, since each pipeline stage has layers of its own."""
    by_rank = world.gather(table.choices)
    if not world.is_main:
        return
    choices = list(dict.fromkeys(choice for choices in by_rank for choice in choices))
    for choice in choices:
        rank = next(rank for rank, own in enumerate(by_rank) if choice in own)
        where = f" on rank {rank}" if world.size > 1 else ""
        for failure in choice.failures:
            note(f"WARNING: for {choice.operation}{where}, {failure}. Using: {choice.kernel}.")
    if failures_only:
        return
    width = max(len(choice.operation) for choice in choices)
    for number, choice in enumerate(choices):
        advice = choice.advice or ("a faster kernel failed its check" if choice.failures else "")
        row = f"{choice.operation:<{width}}  {choice.kernel}{advice and f'  (SLOW: {advice})'}"
        say(f"{'' if number else 'kernels':<8}{row}")
