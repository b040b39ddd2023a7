"""mpitrain report"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="the folder of a run or a tuning, finished or not, or a folder of them",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="report.html",
        metavar="PAGE",
        help="the page to write, or a folder to write it in (report.html)",
    )
    parser.add_argument(
        "--formats",
        type=lambda text: text.lower().replace(",", " ").split(),
        default="pdf,svg",
        metavar="LIST",
        help="of the figures beside the page: any of pdf, svg and png (pdf,svg)",
    )


def run(arguments: argparse.Namespace) -> None:
    from mpitrain.report import write_report

    print(f"The report is in {write_report(arguments.folders, arguments.out, arguments.formats)}")
