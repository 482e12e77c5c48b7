"""Diagonal linear recurrences: any such one, and Mamba's, whose states are never stored."""

from portakern._ops.scans.linear import LINEAR_SCAN
from portakern._ops.scans.selective import SELECTIVE_SCAN

__all__ = ["LINEAR_SCAN", "SELECTIVE_SCAN"]
