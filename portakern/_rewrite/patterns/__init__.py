"""One file for each pattern."""

from portakern._rewrite.patterns.matmul import MATMUL

# A larger pattern comes before those that it holds.
PATTERNS = (MATMUL,)
