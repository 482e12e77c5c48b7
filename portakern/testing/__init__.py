"""The conformance suite, which checks a kernel against NumPy in float64."""

from portakern.testing._conformance import ConformanceTest

__all__ = ["ConformanceTest"]
