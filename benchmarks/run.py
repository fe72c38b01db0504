"""Times our code beside the PyTorch peer, on whichever device is there, and then the whole commands.

    python benchmarks/run.py --peer_python=PYTHON --out=FILE.json [--peer=PATH] [--data=SOURCE]

FILE.json lists each workload's rates, in the peer's units, against the peer's fastest mode. The commands' times go to
FILE.commands.json. Each measurement has a process of its own, and they run one after another.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from commands import time_commands

HERE = Path(__file__).parent
FINETUNED = ("densenet161", "resnet152", "densenet161_fixed", "resnet152_fixed", "dinov2_small", "dinov2_base")
WORKLOADS = (
    *(f"finetune_{name}" for name in FINETUNED),
    "context_pairs",
    "context_sixes",
    "infer_0",
    "infer_1",
    "infer_2",
)


def last_line(*command: object) -> dict:
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(workload: str, peer_python: str, peer: Path, float32: bool) -> dict:
    def ours(precision: str, *folds: int) -> dict:
        return last_line(sys.executable, HERE / "workloads.py", precision, workload, *folds)

    # The peer's `plain` mode is never faster than `eager`.
    peers = {mode: last_line(peer_python, peer, mode, workload) for mode in ("eager", "tuned")}
    best, default = max(peers.values(), key=lambda row: row["per_second"]), ours("auto")
    row = {
        "workload": workload,
        "ours": default["per_second"],
        "peer": best["per_second"],
        "ratio": default["per_second"] / best["per_second"],
        "peer_mode": best["mode"],
        "device": default["device"],
        "first_call_s": default["first_call_s"],
        "peer_wall_s": best["wall_s"],
    }
    one_fold = (1,) if workload.startswith("finetune") else ()
    if one_fold:
        single = ours("auto", *one_fold)["per_second"]
        row |= {"ratio_kind": "five-fold", "ours_single_fold": single, "single_fold_ratio": single / row["peer"]}
    if float32:
        plain, eager = ours("float32", *one_fold)["per_second"], peers["eager"]["per_second"]
        row |= {"ours_float32": plain, "peer_eager": eager, "float32_ratio": plain / eager}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer_python", required=True, help="a Python with torch, torchvision and timm")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peer", type=Path, default=HERE / "torch_peer.py")
    parser.add_argument("--workloads", nargs="*", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--float32", action=argparse.BooleanOptionalAction, default=True, help="also against `eager`")
    parser.add_argument("--commands", action=argparse.BooleanOptionalAction, default=True, help="also whole commands")
    parser.add_argument("--data", help="what `train` is timed on; by default 400 generated images")
    options, rows = parser.parse_args(), []
    for workload in options.workloads:
        rows.append(compare(workload, options.peer_python, options.peer, options.float32))
        print(json.dumps(rows[-1]), flush=True)
        options.out.write_text(json.dumps(rows, indent=1))
    if options.commands:
        options.out.with_suffix(".commands.json").write_text(json.dumps(time_commands(options.data), indent=1))


if __name__ == "__main__":
    main()
