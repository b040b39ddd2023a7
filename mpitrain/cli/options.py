"""Options that several commands share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def add_ranks(parser: argparse.ArgumentParser) -> None:
    """Offer -n. `main` starts the ranks before the command runs."""
    parser.add_argument(
        "-n", dest="ranks", type=positive, metavar="RANKS", help="start this many ranks here"
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="a job file, or the name of a bundled job")
    add_overrides(parser, "the job")


def add_overrides(parser: argparse.ArgumentParser, of: str) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="TABLE.KEY=VALUE",
        help=f"override one key of {of}; may be repeated",
    )


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write (runs/JOB)")


def out_folder(arguments: argparse.Namespace) -> Path:
    return arguments.out or Path("runs", Path(arguments.job).stem)
