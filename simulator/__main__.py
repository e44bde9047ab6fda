"""Runs a `plait` command on the simulated GPU: `python -m simulator sft --model ...`.

The losses that it prints and the weights that it writes mean nothing.
"""

import argparse
import sys

from plait.cli import main
from simulator import simulated_gpu

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc_per_node", type=int, default=1)
    with simulated_gpu(parser.parse_known_args()[0].nproc_per_node):
        sys.exit(main())
