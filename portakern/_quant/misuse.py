"""Says what to do when code takes a quantized weight for an array."""

from typing import Any, NoReturn

import jax


class NotAnArray:
    """The code at fault is often a model's own, far from the call that quantized its weight."""

    def _advice(self) -> str:
        return (
            f"{self} is not an array. Pass it to an op such as pk.matmul, or use its dequantize(). "
            "If pk.quantize_weights made it, call the function through pk.accelerate. "
            "If pk.nnx.quantize made it, and the model's own code reads this weight, keep that "
            "layer in floats with exclude=."
        )

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(self._advice())

    __getitem__ = __array__ = __jax_array__ = __neg__ = __abs__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _missing(name: str) -> property:
    def read(self: NotAnArray) -> NoReturn:
        raise AttributeError(f"There is no {name}: {self._advice()}")

    return property(read)


for _name in dir(jax.Array):
    if not _name.startswith("_"):
        setattr(NotAnArray, _name, _missing(_name))
