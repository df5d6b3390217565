"""python -m benchmarks [--parts cost precision] [--workloads default zoo] [--scale 0.2]"""

import argparse

from benchmarks import cost, growth, precision
from benchmarks.workloads import WORKLOADS

PARTS = {"cost": cost, "precision": precision, "growth": growth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the runs' lengths")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part].run(arguments.workloads, arguments.scale)
