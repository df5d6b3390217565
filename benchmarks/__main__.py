"""python -m benchmarks [--parts cost precision] [--workloads default zoo] [--scale 0.2]"""

import argparse
from dataclasses import replace

from benchmarks import (
    algorithms,
    checkpoints,
    claims,
    cost,
    demo,
    growth,
    interfaces,
    learning,
    pointwise,
    precision,
    scaling,
    steady,
    steady_tables,
    study_results,
    transfer,
    transfer_cost,
    transfer_gate,
    transfer_pretraining,
)
from benchmarks.findings import report as findings
from benchmarks.workloads import WORKLOADS

PARTS = {
    "cost": cost.run,
    "options": cost.options,
    "precision": precision.run,
    "growth": growth.run,
    "algorithms": algorithms.run,
    "learning": learning.check_defaults,
    "sweep": learning.sweep,
    "findings": findings.run,
    "inspect": checkpoints.agreement,
    "demo": demo.run,
    "interfaces": interfaces.run,
    "copying": transfer.copying,
    "gating": transfer_gate.run,
    "cosine-gates": transfer.cosine_gates,
    "pretraining": transfer.pretraining,
    "pretraining-values": transfer_pretraining.values,
    "unlabelled": transfer_pretraining.unlabelled,
    "heat": transfer.heat,
    "transfer-cost": transfer_cost.run,
    "scaling": scaling.run,
    "steady-time": steady.times,
    "steady-tables": steady_tables.run,
    "study-results": study_results.run,
    "claims": claims.run,
    "pointwise": pointwise.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["cost", "precision"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the runs' lengths")
    parser.add_argument("--device", default="cpu", help="for the workloads")
    arguments = parser.parse_args()
    for name, workload in WORKLOADS.items():
        WORKLOADS[name] = replace(workload, device=arguments.device)
    for part in arguments.parts:
        PARTS[part](arguments.workloads, arguments.scale)
