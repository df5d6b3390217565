"""The command line."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# The integration is named here and nowhere else in the core, and loads only when it is needed.
_INTEGRATION = "interference_sb3"
_DEFAULT_TRIAL = f"{_INTEGRATION}.studies:train"
_INSPECTOR = f"{_INTEGRATION}:inspect_checkpoints"
_RECORDER = f"{_INTEGRATION}.transfer.recording:record"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="interference-monitor")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    inspect = commands.add_parser(
        "inspect",
        help="judge saved models whose run is over",
        description="Plays episodes and takes trial updates on a copy of each saved model, and "
        "prints a summary. No file is changed. SB3's files are pickles, which can run any code: "
        "open only those that you trust.",
    )
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("paths", nargs="+", metavar="MODEL.zip", help="or a folder of them")
    inspect.add_argument(
        "--env",
        metavar="ID",
        help="a Gymnasium id, module:Id-v0, or module:function that builds the environment with "
        "its wrappers; RL Zoo's folders need none",
    )
    inspect.add_argument("--buffer", metavar="FILE", help="the saved replay buffer")
    inspect.add_argument("--vecnormalize", metavar="FILE", help="the saved VecNormalize")
    inspect.add_argument(
        "--algo", dest="algorithm", metavar="CLASS", help="module:Class, for a class of your own"
    )
    inspect.add_argument("--seed", type=int, default=0, help="of episodes and updates (default: 0)")

    report = commands.add_parser("report", help="make one HTML page from run records")
    report.set_defaults(run=_report)
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="searched for records")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE")
    report.add_argument("--csv", type=Path, metavar="FILE", help="also write the curves' points")

    study = commands.add_parser("study", help="train a grid of settings on many seeds")
    study.set_defaults(run=_study)
    study.add_argument("spec", metavar="SPEC", help=f"a TOML file, or: {', '.join(_built_in())}")
    study.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="resumed if it exists"
    )
    where = study.add_mutually_exclusive_group()
    where.add_argument("--workers", type=_positive, metavar="N", help="default: one for each core")
    where.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster to run on")
    study.add_argument("--retry-failed", action="store_true", help="repeat the runs that failed")

    record = commands.add_parser("record", help="play with the keyboard, into a Minari dataset")
    record.set_defaults(run=_record)
    record.add_argument("env", metavar="ENV", help="a Gymnasium id")
    record.add_argument("dataset", metavar="DATASET", help="such as cartpole/mine-v0; is added to")
    record.add_argument("--keys", metavar="MAP", help='such as "left=0,right=1,left+space=2"')
    record.add_argument("--idle", type=int, metavar="ACTION", help="while no key is down")
    record.add_argument("--episodes", type=_positive, metavar="N", help="default: until Escape")
    record.add_argument("--fps", type=_positive, default=15, help="steps a second (default: 15)")
    record.add_argument("--atari", action="store_true", help="with SB3's Atari preprocessing")
    record.add_argument("--stack", type=_positive, default=1, metavar="N", help="as VecFrameStack")
    record.add_argument("--seed", type=int)

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (OSError, ValueError, ImportError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog}: interrupted\n")


def _inspect(options: argparse.Namespace) -> None:
    sys.path.append(os.getcwd())  # for the user's environment and policy classes
    print(pkgutil.resolve_name(_INSPECTOR)(**_arguments(options)))


def _report(options: argparse.Namespace) -> None:
    from interference_monitor.diagnosis.report import write_report  # noqa: PLC0415

    for problem in write_report(options.folders, options.output, options.csv):
        print(problem, file=sys.stderr)
    print(f"Wrote {options.output}")


def _study(options: argparse.Namespace) -> None:
    from interference_monitor.studies import read_spec, run_study  # noqa: PLC0415

    path, built_in = Path(options.spec).expanduser(), _built_in()
    if not path.is_file():
        if options.spec not in built_in:
            raise ValueError(f"{path} is no file, and none of {', '.join(built_in)}.")
        path = built_in[options.spec]
    sys.path.insert(0, str(path.resolve().parent))  # for a trial or an environment beside the spec
    outcome = run_study(
        read_spec(path, _DEFAULT_TRIAL),
        options.out.expanduser(),
        scheduler=options.scheduler,
        workers=options.workers,
        retry_failed=options.retry_failed,
    )
    print(outcome)
    if outcome.counts["failed"]:
        sys.exit(3)


def _record(options: argparse.Namespace) -> None:
    dataset = pkgutil.resolve_name(_RECORDER)(**_arguments(options))
    count = f"{dataset.total_episodes} episodes, {dataset.total_steps} steps" if dataset else ""
    print(f"{options.dataset} has {count}." if dataset else "Nothing was recorded.")


def _arguments(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name != "run"}


def _built_in() -> dict[str, Path]:
    package: Any = find_spec(_INTEGRATION)
    files = (Path(package.origin).parent / "studies" / "specs").glob("*.toml")
    return dict(sorted((file.stem, file) for file in files))


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, but got {text!r}")
    return int(text)
