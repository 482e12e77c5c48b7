"""Finds what `kernels/CMakeLists.txt` installs for these kernels."""

import functools
import importlib.metadata
import re
from pathlib import Path

_HERE = Path(__file__).parent


def installed(name: str) -> Path | None:
    if (beside := _HERE / name).exists():
        return beside
    # An editable install keeps what was built apart from the Python files.
    for package in importlib.metadata.distributions(name="portakern"):
        path = Path(str(package.locate_file(f"portakern/_backends/cuda/nvrtc/{name}")))
        if path.exists():
            return path
    return None


@functools.cache
def sources() -> dict[str, str]:
    """The CUDA sources by file name. In a checkout they are its own, so edits need no build."""
    checkout = _HERE.parents[3] / "kernels" / "cuda"
    folder = checkout if (checkout / "product.cu").is_file() else installed("sources")
    paths = sorted(folder.glob("*.cu*")) if folder else []
    return {path.name: path.read_text("utf-8") for path in paths}


@functools.cache
def fields_of(kernel: str, struct: str) -> dict[str, str]:
    """The type of each field, in order, as the kernel's file or a header declares them."""
    texts = (text for name, text in sources().items() if name == f"{kernel}.cu" or ".cuh" in name)
    (body,) = re.findall(rf"^struct {struct} {{\n(.*?)^}};", "".join(texts), re.M | re.S)
    found = re.findall(r"^  (?:const )?(\w+)\*? (\w+)(?:\[.*?\])?;", body, re.M)
    return {name: its_type for its_type, name in found}
