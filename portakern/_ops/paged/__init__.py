"""The paged cache, and the ops that write it and attend to it."""

from portakern._ops.paged.attention import PAGED_ATTENTION
from portakern._ops.paged.cache import PagedCache
from portakern._ops.paged.write import WRITE_CACHE

__all__ = ["PAGED_ATTENTION", "WRITE_CACHE", "PagedCache"]
