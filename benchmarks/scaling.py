"""Wall time and peak memory of `mcua train` on 400 and on 4,000 generated images.

python benchmarks/scaling.py [FLAG OF mcua train ...]
"""

import sys
import tempfile
from pathlib import Path

from commands import measure, write_training_images

if __name__ == "__main__":
    for count in (400, 4000):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            flags = f"--data={write_training_images(folder / 'images', count)}", f"--workdir={folder}/run"
            measure(f"train {count}", folder / "cache", "train", *flags, *sys.argv[1:])
