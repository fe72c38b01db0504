"""Time and peak memory of `mcua train` on 400 and on 4,000 generated images.

    python benchmarks/scaling.py

It runs `laptop` on a seventh of the patch size. The features are as many and as large, but far quicker to make.
"""

import tempfile
from pathlib import Path

from commands import measure, write_training_images

SMALL = {"short_side": 48, "patch": 32, "context_stride": 16, "vote_stride": 16}

if __name__ == "__main__":
    flags = ["--config=laptop", *(f"--config.branches.{name}={value}" for name, value in SMALL.items())]
    for count in (400, 4000):
        with tempfile.TemporaryDirectory() as scratch:
            images = write_training_images(Path(scratch, "images"), count, (128, 96))
            measure(f"train {count}", Path(scratch), "train", f"--data={images}", f"--workdir={scratch}/run", *flags)
