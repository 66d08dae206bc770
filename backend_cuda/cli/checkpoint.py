"""Write a checkpoint in Edge0's format with seeded random weights, for tests and benchmarks."""

import argparse

from backend_cuda.cli import CommandError, checks
from backend_cuda.synthetic.edge0 import SIZES, write_checkpoint
from backend_cuda.synthetic.edge0_tiers import TIERS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tier", choices=TIERS)
    parser.add_argument("folder", type=checks.path, help="a new or empty folder")
    parser.add_argument("--size", choices=SIZES, default="small", help="full is 4.5 or 20 GB (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    try:
        folder = write_checkpoint(args.folder, args.tier, args.size, args.seed)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot write the checkpoint: {error}") from error
    print(f"Wrote {sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.2f} GB to {folder}")
