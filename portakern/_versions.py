"""Which versions are installed, and whether Flax works with this jax."""

import importlib
import importlib.metadata
import sys

from portakern._compat import NEWEST_TESTED_JAX

# Later releases of both need Python 3.12.
_JAX, _FLAX = (
    (NEWEST_TESTED_JAX, "0.12.12") if sys.version_info >= (3, 12) else ("0.10.2", "0.12.8")
)


def installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def import_flax() -> None:
    """Flax uses JAX's private names too, so a release of either can break its import."""
    try:
        for module in ("flax.linen", "flax.nnx"):
            importlib.import_module(module)
    except Exception as error:
        raise ImportError(
            f"The layers and models need Flax, but flax {installed('flax')} cannot be imported "
            f"with jax {installed('jax')} ({type(error).__name__}: {error}). The ops and the "
            f"device module work without it. This pair works: "
            f"pip install jax=={_JAX} flax=={_FLAX}"
        ) from error
