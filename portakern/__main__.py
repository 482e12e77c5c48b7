"""`python -m portakern` is the `portakern` command."""

import sys

from portakern._cli import main

sys.exit(main())
