"""An MkDocs hook that fills reference.md with every public name, for mkdocstrings to describe."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

MODULES = ("", ".nnx", ".linen", ".models", ".device", ".testing", ".extend", ".models.extend")


def entries() -> Iterator[str]:
    seen = set()
    for suffix in MODULES:
        module = importlib.import_module(f"portakern{suffix}")
        yield f"## pk{suffix}\n\n{inspect.getdoc(module)}\n"
        for name in module.__all__:
            # An op is an object, whose signature and docstring are those of the function inside.
            value = inspect.unwrap(getattr(module, name))
            if inspect.ismodule(value):
                continue
            is_defined = inspect.isclass(value) or inspect.isfunction(value)
            home = (
                f"{value.__module__}.{value.__name__}"
                if is_defined
                else f"{module.__name__}.{name}"
            )
            if home in seen:
                yield f"### {name}\n\nThe same as [`{value.__name__}`][{home}].\n"
            else:
                yield f"::: {home}\n    options: {{heading: {name}, toc_label: {name}}}\n"
            seen.add(home)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return "\n".join([markdown, *entries()]) if page.file.src_uri == "reference.md" else markdown
