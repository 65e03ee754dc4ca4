"""`python -m normgen` is the `normgen` command."""

import sys

from normgen.cli import main

sys.exit(main())
