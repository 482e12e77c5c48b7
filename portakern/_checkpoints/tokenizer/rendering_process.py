"""The program that `rendering` starts: it answers each line of JSON with another.

It imports nothing of portakern's, so that it starts quickly.
"""

import datetime
import functools
import json
import signal
import sys
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_LONGEST_ERROR = 1000


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the text to train on, and changes nothing in a prompt."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    """With the helpers that Transformers gives a template."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(template)


def _limit(seconds: float, memory: int | None) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Unhandled, its signal ends the process.
    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_AS)[1]
        fits = memory is not None and (most == resource.RLIM_INFINITY or memory < most)
        resource.setrlimit(resource.RLIMIT_AS, (memory if memory and fits else most, most))


def _answer(
    template: str, variables: dict[str, Any], seconds: float, memory: int, length: int
) -> dict[str, str]:
    _limit(seconds, memory)
    try:
        pieces, room = [], length
        for piece in _compiled(template).generate(variables):
            pieces.append(piece)
            if (room := room - len(piece)) < 0:
                return {"error": f"it passed the limit on its output, {length:,} characters."}
        return {"text": "".join(pieces)}
    except MemoryError:
        return {"error": f"it passed the limit on its memory, {memory >> 20} MiB."}
    except Exception as error:  # A template is a program, and can fail in any way.
        return {"error": str(error)[:_LONGEST_ERROR] or type(error).__name__}
    finally:
        _limit(0, None)


if __name__ == "__main__":
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(**json.loads(line))), flush=True)
