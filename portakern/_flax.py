"""Imported ahead of Flax, so that a Flax which does not work here gets a clear error."""

from portakern._versions import import_flax

import_flax()
