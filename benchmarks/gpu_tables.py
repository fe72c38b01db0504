"""Every GPU table of docs/speed.md and docs/results.md. It needs one NVIDIA card to itself.

    python benchmarks/gpu_tables.py --out=FOLDER --peer_python=PYTHON --bach=SOURCE [NAME=MANIFEST ...]

The manifests are further cohorts. `--stages` picks some of:

kernels    the tests of the fused kernels
speed      each workload beside the PyTorch peer, into speed.json
commands   `best` on BACH with an empty cache, and how busy `predict` keeps the card, into commands.json
cohorts    `best` on every cohort, into best.md
paper      one fold of `mcua` on BACH, into paper/tables.md
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import TIFFS, measure, write_tiffs

HERE = Path(__file__).parent
# With 16 processes at a time, the slowest to compile share the first round, and both rounds fit in 80 GB.
WORKLOADS = (
    *("finetune_densenet161", "finetune_densenet161_fixed", "finetune_resnet152", "finetune_resnet152_fixed"),
    *("infer_0", "infer_1", "infer_2", "context_pairs", "context_sixes"),
    *("finetune_dinov2_small", "finetune_dinov2_base"),
)


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def kernels(options: argparse.Namespace) -> None:
    python("-m", "pytest", "-m", "", *(HERE.parent / "tests" / f"test_{name}.py" for name in ("fused", "kernels")))


def speed(options: argparse.Namespace) -> None:
    flags = f"--peer_python={options.peer_python}", f"--out={options.out}/speed.json", f"--jobs={options.jobs}"
    python(HERE / "run.py", *flags, "--no-float32", "--no-commands", "--workloads", *WORKLOADS)


def with_card_use(name: str, cache: Path, *arguments: object) -> dict:
    """Adds the share of the command's time in which a kernel was running."""
    query = "nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"
    with tempfile.TemporaryFile() as samples:
        with subprocess.Popen(query, stdout=samples) as watcher:
            try:
                row = measure(name, cache, *arguments)
            finally:
                watcher.terminate()
        samples.seek(0)
        return row | {"busy_percent": round(statistics.mean(map(int, samples.read().split())), 1)}


def commands(options: argparse.Namespace) -> None:
    """The run is the one that `cohorts` goes on with."""
    run, cache = f"--workdir={options.out}/best-bach-seed0", options.out / "cache"
    if cache.exists():
        sys.exit(f"{cache} exists, and the timing needs an empty cache. Choose a new --out.")
    rows = [with_card_use("train, cold", cache, "train", run, "--config=best", f"--data={options.bach}")]
    with tempfile.TemporaryDirectory() as scratch:
        tiffs, predict = write_tiffs(Path(scratch, "tiffs")), ("predict", run, f"--out={scratch}/answers.csv")
        rows.append(with_card_use("predict 1, cold", cache, *predict, tiffs / "0.tif"))
        rows.append(with_card_use(f"predict {TIFFS}, warm", cache, *predict, tiffs))
    (options.out / "commands.json").write_text(json.dumps(rows, indent=1))


def cohorts(options: argparse.Namespace) -> None:
    os.environ["MCUA_CACHE"] = str(options.out / "cache")
    flags = "--config=best", f"--out={options.out}", f"--seeds={options.seeds}"
    python(HERE / "cohorts.py", *flags, f"bach={options.bach}", *options.cohorts)


def paper(options: argparse.Namespace) -> None:
    python(HERE / "paper_fold.py", options.bach, f"--out={options.out}/paper", *["--stand_ins"] * options.stand_ins)


STAGES = {stage.__name__: stage for stage in (kernels, speed, commands, cohorts, paper)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cohorts", nargs="*", metavar="NAME=MANIFEST")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_tables"))
    parser.add_argument("--stages", type=lambda text: text.split(","), default=list(STAGES))
    parser.add_argument("--peer_python", default=sys.executable, help="a Python with torch, torchvision and timm")
    parser.add_argument("--bach", default="bach", help="by default it is downloaded")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes compile at once; 16 need 80 GB")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--stand_ins", action="store_true", help="as for paper_fold.py")
    arguments = parser.parse_args()
    if not set(arguments.stages) <= STAGES.keys():
        parser.error(f"the stages are {', '.join(STAGES)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.stages:
        STAGES[name](arguments)
