"""`python -m simdrt`."""

import sys

from simdrt.cli.main import main

sys.exit(main())
