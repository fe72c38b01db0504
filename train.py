"""The same as `mcua train`."""

import sys

from mcua_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
