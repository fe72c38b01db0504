"""`python -m mcua_jax` is `mcua`."""

import sys

from mcua_jax.cli.main import main

sys.exit(main())
