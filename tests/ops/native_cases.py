"""Runs the table on the native kernels of the instruction set that the environment names.

With an argument `n`, it runs one in `n` of each op's cases. ONLY_DTYPE in the environment picks
those of one dtype.
"""

import os
import sys

from dispatch.helpers import QUICK

from portakern._backends import cpu
from portakern._trials.run import run_case
from portakern.testing._cases import CASES


def main(stride=1):
    ops = {kernel.op for kernel in cpu.load().kernels}
    cases = [case for op in CASES if op in ops for case in CASES[op][::stride]]
    cases = [case for case in cases if case.dtype == os.environ.get("ONLY_DTYPE", case.dtype)]
    passed = 0
    for case in cases:
        outcome = run_case(case, "native", "cpu", QUICK)
        is_declined = "groups_of_24" in case.name or "_in_fp8" in case.name
        if outcome.passed or (outcome.declined and is_declined):
            passed += 1
        else:
            print(outcome)
    print(f"{cpu.library.load().instruction_set} passed {passed} of {len(cases)}")
    return 0 if 0 < passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
