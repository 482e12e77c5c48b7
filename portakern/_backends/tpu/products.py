"""What `matmul` and `ragged_dot` share. The first is the second with one group."""

import math
from collections.abc import Mapping
from typing import Any

from portakern._backends.blockwise.sizes import block_of, count, distinct, round_up
from portakern._backends.tpu import chips, weights
from portakern._backends.tpu.chips import CHIPS, SUBLANES
from portakern.extend import Call

_FEW_ROWS = 128  # up to here, reading the weight is all the cost


def objection(call: Call) -> str | None:
    if reason := weights.objection(call, *call.arrays[:2]):
        return reason
    return None if configure(call) else "it has too many blocks of rows for the scalar memory"


def configure(call: Call) -> list[Mapping[str, Any]]:
    x, w = call.arrays[:2]
    name = chips.name_of(call)
    rows, groups, mxu = math.prod(x.shape[:-1]), math.prod(w.shape[:-2]), CHIPS[name].mxu
    if rows <= _FEW_ROWS:
        # Narrow blocks, because nothing overlaps the copy of the first.
        shapes = [(round_up(rows, SUBLANES), columns) for columns in (512, 1024, 256)]
    else:
        # A block that holds the edge of a group is multiplied twice, so groups get shorter ones.
        usual = 1024 if groups == 1 else min(max(rows // groups // 2, mxu), 512)
        shapes = [(usual, 2048), (usual // 2, 4096), (usual, 1024)]
        shapes = [(block_of(rows, most, 64), columns) for most, columns in shapes]
    return distinct(
        {"chip": name, "block_rows": block_rows, "block_columns": columns}
        for block_rows, columns in shapes
        if 2 * count(rows, block_rows) + 4 * groups <= chips.MOST_SCALARS
    )
