"""Times our code beside the PyTorch peer, on whichever device is there, and then the whole commands.

    python benchmarks/run.py --peer_python=PYTHON --out=FILE.json [--peer=PATH] [--data=SOURCE] [--jobs=N]

FILE.json lists each workload's rates, in the peer's units, against the peer's fastest mode. The commands' times go to
FILE.commands.json. `--baseline=CHECKOUT` times another checkout of this project too, and then the peer is optional.
Each measurement has a process of its own, and nothing else runs while it is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from commands import time_commands

HERE = Path(__file__).parent
STAY = HERE / "stay.py"
FINETUNED = ("densenet161", "resnet152", "densenet161_fixed", "resnet152_fixed", "dinov2_small", "dinov2_base")
WORKLOADS = (
    *(f"finetune_{name}" for name in FINETUNED),
    "context_pairs",
    "context_sixes",
    "infer_0",
    "infer_1",
    "infer_2",
)
Command = tuple[object, ...]


def commands_for(workload: str, options: argparse.Namespace) -> dict[str, Command]:
    ours, one_fold = (sys.executable, STAY, HERE / "workloads.py"), (1,) if workload.startswith("finetune") else ()
    commands: dict[str, Command] = {"ours": (*ours, "auto", workload)}
    if options.baseline:
        script = options.baseline / "benchmarks/workloads.py"
        commands["baseline"] = "env", f"PYTHONPATH={options.baseline}", sys.executable, STAY, script, "auto", workload
    if not options.peer_python:
        return commands
    commands["tuned"] = options.peer_python, STAY, options.peer, "tuned", workload
    if one_fold:
        commands["single"] = *ours, "auto", workload, *one_fold
    if options.float32:
        # The peer's `plain` mode is never faster than `eager`.
        commands["eager"] = options.peer_python, STAY, options.peer, "eager", workload
        commands["float32"] = *ours, "float32", workload, *one_fold
    return commands


def run_together(commands: list[Command]) -> list[dict | None]:
    """Each command's line of JSON, unless it fails. They compile side by side, and take turns to be timed."""
    with tempfile.NamedTemporaryFile() as lock:
        environment = os.environ | {"PEER_LOCK": lock.name, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [subprocess.Popen(map(str, line), env=environment, **pipes) for line in commands]
        outputs = [next((line for line in process.stdout if line.startswith(b"{")), None) for process in processes]
        for process in processes:
            process.stdin.close()
        for process in processes:
            process.wait()
    return [output and json.loads(output) for output in outputs]


def run_all(commands: list[Command], jobs: int) -> Iterator[dict]:
    """A command that fails beside others, most likely for want of memory, runs again alone."""
    for first in range(0, len(commands), jobs):
        batch = commands[first : first + jobs]
        for command, result in zip(batch, run_together(batch), strict=True):
            if not (result := result or (len(batch) > 1 and run_together([command])[0])):
                sys.exit(f"Failed: {' '.join(map(str, command))}")
            yield result


def compare(workload: str, results: dict[str, dict]) -> dict:
    rates = {name: result["per_second"] for name, result in results.items()}
    row = {
        "workload": workload,
        "ours": rates["ours"],
        "device": results["ours"]["device"],
        "first_call_s": results["ours"]["first_call_s"],
    }
    if baseline := rates.get("baseline"):
        row |= {"baseline": baseline, "baseline_ratio": rates["ours"] / baseline}
        row |= {"baseline_first_call_s": results["baseline"]["first_call_s"]}
    if "tuned" not in rates:
        return row
    mode = max({"tuned", "eager"} & set(rates), key=rates.get)
    row |= {
        "peer": rates[mode],
        "ratio": rates["ours"] / rates[mode],
        "peer_mode": mode,
        "peer_wall_s": results[mode]["wall_s"],
    }
    if single := rates.get("single"):
        row |= {"ratio_kind": "five-fold", "ours_single_fold": single, "single_fold_ratio": single / rates[mode]}
    if plain := rates.get("float32"):
        row |= {"ours_float32": plain, "peer_eager": rates["eager"], "float32_ratio": plain / rates["eager"]}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer_python", help="a Python with torch, torchvision and timm")
    parser.add_argument("--baseline", type=Path, help="another checkout of this project")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peer", type=Path, default=HERE / "torch_peer.py")
    parser.add_argument("--workloads", nargs="*", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--float32", action=argparse.BooleanOptionalAction, default=True, help="also `eager`, and ours")
    parser.add_argument("--commands", action=argparse.BooleanOptionalAction, default=True, help="also whole commands")
    parser.add_argument("--data", help="what `train` is timed on; by default 400 generated images")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes compile at once, if memory allows")
    options, rows = parser.parse_args(), []
    if not (options.peer_python or options.baseline):
        parser.error("give --peer_python, --baseline or both")
    planned = {workload: commands_for(workload, options) for workload in options.workloads}
    results = run_all([command for commands in planned.values() for command in commands.values()], options.jobs)
    for workload, commands in planned.items():
        rows.append(compare(workload, {name: next(results) for name in commands}))
        print(json.dumps(rows[-1]), flush=True)
        options.out.write_text(json.dumps(rows, indent=1))
    if options.commands:
        options.out.with_suffix(".commands.json").write_text(json.dumps(time_commands(options.data), indent=1))


if __name__ == "__main__":
    main()
