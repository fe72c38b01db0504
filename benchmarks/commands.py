"""Wall time and peak memory of whole commands, with the device's default preset.

    python benchmarks/commands.py [SOURCE [FOLDER_TO_KEEP]]

Cold means an empty cache folder, and warm one that has compiled programs but no stages. Pretrained weights are
downloaded beforehand or counted, as they happen to be.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from mcua_jax.data import synthetic

TIFFS, DISTINCT_TIFFS, TRAINING_IMAGES = 1000, 20, 400


def measure(name: str, cache: Path, *arguments: object) -> dict:
    command, start = [sys.executable, "-m", "mcua_jax", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"MCUA_CACHE": str(cache)}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    # Linux counts kilobytes, and macOS bytes.
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {"command": name, "seconds": round(time.perf_counter() - start, 1), "peak_gb": round(peak / 1e9, 2)}
    row["cpu_seconds"] = round(usage.ru_utime + usage.ru_stime, 1)
    print(json.dumps(row), flush=True)
    return row


def write_training_images(folder: Path, count: int = TRAINING_IMAGES, size: tuple[int, int] = (448, 336)) -> Path:
    for seed in range(count):
        (file := folder / synthetic.CLASSES[seed % 3] / f"{seed}.png").parent.mkdir(parents=True, exist_ok=True)
        synthetic.draw(seed % 3, seed, size).save(file)
    return folder


def write_tiffs(folder: Path) -> Path:
    """Links to a few files, which spares 9 GB of disk. Each is still decoded and classified."""
    folder.mkdir()
    for number in range(TIFFS):
        if number < DISTINCT_TIFFS:
            picture = synthetic.draw(number % 3, number, (512, 384))
            picture.resize((2048, 1536), Image.Resampling.BICUBIC).save(folder / f"{number}.tif")
        else:
            os.link(folder / f"{number % DISTINCT_TIFFS}.tif", folder / f"{number}.tif")
    return folder


def time_commands(data: str | None = None, keep: str | None = None) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        source, tiffs = data or write_training_images(folder / "images"), write_tiffs(folder / "tiffs")
        for seed, state in enumerate(("cold", "warm")):
            measure("cache --clear", folder / "cache train", "cache", "--clear")
            run = f"--workdir={keep or folder}/image-seed{seed}"
            predict = "predict", run, f"--out={folder}/answers.csv"
            commands = {
                "--help": ("--help",),
                "train": ("train", run, f"--data={source}", f"--config.seed={seed}"),
                "eval": ("eval", run),
                "predict 1": (*predict, tiffs / "0.tif"),
                f"predict {TIFFS}": (*predict, tiffs),
            }
            rows += [measure(f"{name}, {state}", folder / f"cache {name}", *args) for name, args in commands.items()]
        other = f"{folder}/other"
        follow_ups = {
            "train, another context setting": (
                *commands["train"],
                f"--workdir={other}",
                "--config.context.dropout=0.3",
            ),
            "sample": ("sample", run, "--sampler=sgld"),
            "compare": ("compare", f"--out={folder}/tables", run.removeprefix("--workdir="), other),
        }
        return rows + [measure(name, folder / "cache train", *args) for name, args in follow_ups.items()]


if __name__ == "__main__":
    time_commands(*sys.argv[1:])
