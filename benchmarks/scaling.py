"""How time and peak memory grow with the training set, up to PatchCamelyon's size.

    python benchmarks/scaling.py FOLDER [COUNT ...]

It runs `demo` on generated tiles of 96x96, a hundred to a patient. The tiles stay in FOLDER for the next call.
"""

import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from commands import measure
from PIL import Image

from mcua_jax.files import write_csv

COUNTS = 2000, 32_000, 300_000


def tile(seed: int) -> Image.Image:
    """Blots whose size tells the class. They are far quicker to draw than the demo's pictures."""
    side = 12 + 6 * (seed % 3)
    density = np.random.default_rng(seed).random((side, side, 1))
    blots = (240, 200, 225) - density * (150, 160, 80)
    return Image.fromarray(blots.astype(np.uint8)).resize((96, 96), Image.Resampling.BICUBIC)


def manifest_row(folder: Path, seed: int) -> tuple[str, str, str]:
    file = folder / f"{seed // 1000}/{seed}.jpg"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        tile(seed).save(file, quality=90)
    return str(file), f"class{seed % 3}", f"p{seed // 100}"


if __name__ == "__main__":
    tiles = Path(sys.argv[1]).absolute()
    for count in map(int, sys.argv[2:] or COUNTS):
        with multiprocessing.Pool() as pool:
            rows = pool.map(partial(manifest_row, tiles), range(count), chunksize=1000)
        with tempfile.TemporaryDirectory(dir=tiles) as scratch:
            folder, run = Path(scratch), f"--workdir={scratch}/run"
            write_csv(folder / "tiles.csv", ("path", "label", "patient"), rows)
            measure(f"train {count}", folder, "train", run, "--config=demo", f"--data={folder}/tiles.csv")
            measure(f"eval {count}", folder, "eval", run)
            measure(f"predict 1 from {count}", folder, "predict", run, f"--out={folder}/answers.csv", rows[0][0])
