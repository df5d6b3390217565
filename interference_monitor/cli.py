"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="interference-monitor")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    report = commands.add_parser("report", help="make one HTML page from run records")
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="searched for records")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE")
    report.add_argument("--csv", type=Path, metavar="FILE", help="also write the curves' points")
    options = parser.parse_args(arguments)
    try:
        from interference_monitor.diagnosis.report import write_report  # noqa: PLC0415

        for problem in write_report(options.folders, options.output, options.csv):
            print(problem, file=sys.stderr)
    except (OSError, ValueError, ImportError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"Wrote {options.output}")
