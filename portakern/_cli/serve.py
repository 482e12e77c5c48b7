"""Serve a model over HTTP, with OpenAI's interface."""

import argparse
import contextlib
import os
import signal
import sys

from portakern._checkpoints.peft import locate
from portakern._checkpoints.tokenizer import read_tokenizer
from portakern._cli import model_options
from portakern._cli.program_cache import keep_compiled_programs
from portakern.device import DeviceInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must give (default: $PORTAKERN_API_KEY)")
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help="a LoRA adapter, which a request chooses as its model",
    )
    add("--max-requests", type=int, default=32, help="how many run at once (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    try:
        from portakern import _server
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Serving needs the package {error.name}. Install portakern with its `serve` extra: "
            "pip install '.[serve]' in its folder."
        ) from None
    from portakern.models import Engine, embed
    from portakern.models.extend import Decoder

    keep_compiled_programs()
    model_options.check(arguments)
    adapters = dict(_named(each) for each in arguments.adapter)
    if len(adapters.keys() - {arguments.model}) < len(arguments.adapter):
        raise ValueError("Each --adapter needs a name of its own, which is not the model's.")
    api_key = (
        os.environ.get("PORTAKERN_API_KEY") if arguments.api_key is None else arguments.api_key
    )
    with _server.bound(arguments.host, arguments.port, api_key) as listener:
        tokenizer = read_tokenizer(*locate(arguments.model).tokenizer())
        model, _ = model_options.load(arguments, DeviceInfo(arguments.device))
        engine = None
        if isinstance(model, Decoder) or adapters:
            if getattr(model._config, "needs_features", False):
                raise ValueError(f"{arguments.model} is not a model that continues text.")
            sizes = {name: getattr(arguments, name) for name in ("cache_tokens", "max_requests")}
            engine = Engine(model, cache_format=arguments.cache_format, **sizes)
            for name, source in adapters.items():
                engine.add_adapter(name, source)
            print("Compiling", file=sys.stderr, flush=True)
            engine.precompile()
        else:
            embed(model, [""], tokenizer=tokenizer)  # which refuses any other kind of model
        stops = *model.stop_tokens, *tokenizer._end_tokens
        served = _server.Served(arguments.model, model, tokenizer, engine, list(adapters), stops)
        # Uvicorn raises the signal again once it has finished.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            _server.serve(served, listener, api_key)


def _named(adapter: str) -> tuple[str, str]:
    name, _, source = adapter.partition("=")
    if not name or not source:
        raise ValueError(f"--adapter must be NAME=SOURCE, got {adapter!r}.")
    return name, source
