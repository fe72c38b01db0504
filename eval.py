"""The same as `mcua eval`."""

import sys

from mcua_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
