"""How time and peak memory grow with the training set, up to PatchCamelyon's size.

    python benchmarks/scaling.py FOLDER [COUNT ...]

It runs `demo` on generated tiles of 96x96, a hundred to a patient. They stay in FOLDER, since drawing them is slow.
"""

import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

from commands import measure

from mcua_jax.data import synthetic
from mcua_jax.files import write_csv

COUNTS = 2000, 32_000, 300_000


def manifest_row(folder: Path, seed: int) -> tuple[str, str, str]:
    file = folder / f"{seed // 1000}/{seed}.png"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        synthetic.draw(seed % 3, seed, (96, 96)).save(file, compress_level=1)
    return str(file), synthetic.CLASSES[seed % 3], f"p{seed // 100}"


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
