"""What differs between jax versions, or is awkward to import."""

from typing import Any

import jax

# Its public home, jax.extend, imports part of Pallas, which `import portakern` must not.
Primitive: Any = type(jax.lax.sin_p)
