"""The engine beside llama.cpp's batched decoding, fixed batches, and itself without each feature.

`run.py serving` runs these. Each time is of whole requests, from an empty cache to their tokens.
"""

import contextlib
import http.client
import itertools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import generation
import llama_cpp_peer
import numpy as np
import timing
from perplexity import CHUNK, SCORED
from timing import BARE, FIXED, FREE, LLAMA_CPP, NO_PREFIX, NO_SPECULATION, OURS

import portakern as pk
from portakern import _server

_BATCH, _CACHE_TOKENS, _PREFIX_TOKENS, _GUESSES = 16, 8192, 1500, 7
# Tokens of the answer that are given. With none, the model may set itself other tasks.
_OPENING = 4
_STEPS = 8  # in one call, as the server makes them
_PASSAGE = (
    "The lighthouse on the northern cape was built in 1874 from granite that was quarried on the "
    "island. Its first keeper, a retired sailor, kept a diary of every ship that passed, and of "
    "the weather each day for thirty-one years. The lamp burned whale oil at first, and later "
    "kerosene, until a cable from the mainland brought electricity in 1952. Today the tower is a "
    "museum, and visitors can climb its 214 steps to see the old lens, which weighs three tons."
)
_random = np.random.default_rng(0)


def _model() -> Any:
    return pk.models.load(generation.MODEL, device="cpu", quantize="int4", input_format="int8")


def _engine(model: Any, **options: Any) -> pk.models.Engine:
    engine = pk.models.Engine(model, cache_tokens=_CACHE_TOKENS, **options)
    engine.precompile()
    return engine


def _prompt(length: int) -> list[int]:
    """A new one each time, so that the engine finds none of it in its cache."""
    return _random.integers(100, 30_000, length).tolist()


def _serve(
    engine: Any, prompts: Sequence[list[int]], counts: Sequence[int], **options: Any
) -> list[list[int]]:
    answers: dict[int, list[int]] = {
        engine.add(prompt, max_new_tokens=int(count), stop_tokens=(), **options): []
        for prompt, count in zip(prompts, counts, strict=True)
    }
    while engine.busy:
        for event in engine.step(_STEPS):
            answers[event.request].append(event.token)
    return list(answers.values())


def _in_fixed_batches(model: Any, lengths: np.ndarray, counts: np.ndarray) -> None:
    """Each batch runs until its longest answer ends."""
    for own, wanted in zip(lengths.reshape(-1, _BATCH), counts.reshape(-1, _BATCH), strict=True):
        prompts = [_prompt(own.max()) for _ in own]
        options = {"prompt_lengths": own, "max_new_tokens": int(wanted.max()), "stop_tokens": ()}
        pk.models.generate(model, prompts, **options).block_until_ready()


def equal_requests(rounds: int) -> dict[str, timing.Timing]:
    model, sizes = _model(), np.full(_BATCH, 64)
    path = llama_cpp_peer.gguf_file(generation.MODEL, "Q4_0", generation.GGUF_FOLDER)
    peer = llama_cpp_peer.Peer(path, timing.threads(), context=2 * sizes.sum(), sequences=_BATCH)
    engine = _engine(model)

    def theirs() -> None:
        peer.reset()
        new = [_prompt(size) for size in sizes]
        for _ in range(sizes[0]):
            new = peer.extend_each(new).argmax(1)[:, None].tolist()

    rivals = {
        OURS: lambda: _serve(engine, [_prompt(size) for size in sizes], sizes),
        FIXED: lambda: _in_fixed_batches(model, sizes, sizes),
        LLAMA_CPP: theirs,
    }
    return timing.in_turns(rivals, rounds)


def mixed_requests(rounds: int) -> dict[str, timing.Timing]:
    """Prompts of 16 to 256 tokens and answers of 8 to 128, each even on a logarithmic scale."""
    lengths, counts = (least * 16 ** _random.random(64) for least in (16, 8))
    model, lengths, counts = _model(), lengths.astype(int), counts.astype(int)
    engine = _engine(model)
    rivals = {
        OURS: lambda: _serve(engine, [_prompt(size) for size in lengths], counts),
        FIXED: lambda: _in_fixed_batches(model, lengths, counts),
    }
    return timing.in_turns(rivals, rounds)


def shared_prefix(rounds: int) -> dict[str, timing.Timing]:
    """To the first token, with a question of 16 tokens after the prefix."""
    model, prefix = _model(), _prompt(_PREFIX_TOKENS)
    warm, cold = _engine(model), _engine(model)
    rivals = {
        OURS: lambda: _serve(warm, [prefix + _prompt(16)], [1]),
        NO_PREFIX: lambda: _serve(cold, [_prompt(_PREFIX_TOKENS + 16)], [1]),
    }
    return timing.in_turns(rivals, rounds)


def speculation(rounds: int) -> dict[str, timing.Timing]:
    model, tokenizer = _model(), pk.models.load_tokenizer(generation.MODEL)
    passage, answers = tokenizer.encode(_PASSAGE), {}

    def rival(name: str, guesses: int) -> Any:
        engine, numbers = _engine(model, speculation=guesses), itertools.count()

        def run() -> None:
            # The number keeps the prompt from being found in the cache.
            message = f"Task {next(numbers)}. Repeat this text exactly:\n\n{_PASSAGE}"
            prompt = tokenizer.encode_chat(message) + passage[:_OPENING]
            answers[name] = _serve(engine, [prompt], [len(passage) - _OPENING])[0]
            if np.mean(np.equal(answers[name], passage[_OPENING:])) < 0.5:
                raise RuntimeError(f"The model did not copy: {tokenizer.decode(answers[name])}")

        return run

    times = timing.in_turns(
        {OURS: rival(OURS, _GUESSES), NO_SPECULATION: rival(NO_SPECULATION, 0)}, rounds
    )
    if answers[OURS] != answers[NO_SPECULATION]:
        raise RuntimeError("Speculation changed the answer.")
    return times


def over_http(rounds: int) -> dict[str, timing.Timing]:
    """Streamed, to clients that share the processor with the server."""
    model, sizes = _model(), np.full(_BATCH, 64)
    bare, tokenizer = _engine(model), pk.models.load_tokenizer(generation.MODEL)
    server = _server.server_for(_server.Served("model", model, tokenizer, _engine(model)), None)

    def ask(size: int) -> None:
        body = {"prompt": _prompt(size), "max_tokens": size, "stream": True, "ignore_eos": True}
        with contextlib.closing(http.client.HTTPConnection(*listener.getsockname())) as link:
            link.request("POST", "/v1/completions", json.dumps(body))
            if b'"length"' not in (answer := link.getresponse().read()):
                raise RuntimeError(answer.decode())

    with _server.bound("127.0.0.1", 0, None) as listener, ThreadPoolExecutor(_BATCH + 1) as pool:
        listener.listen()
        pool.submit(server.run, [listener])
        rivals = {
            OURS: lambda: list(pool.map(ask, sizes.tolist())),
            BARE: lambda: _serve(bare, [_prompt(size) for size in sizes], sizes),
        }
        try:
            return timing.in_turns(rivals, rounds)
        finally:
            server.should_exit = True


def under_a_schema(rounds: int) -> dict[str, timing.Timing]:
    """One request, whose array is too long to end."""
    engine, tokenizer = _engine(_model()), pk.models.load_tokenizer(generation.MODEL)
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    person = {"properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": {"type": "object"} | person, "minItems": 50}
    grammar = pk.models.Grammar.from_json_schema(schema, tokenizer)
    prompt = tokenizer.encode_chat("List fifty people, with names and ages, as JSON.")
    rivals = {
        OURS: lambda: _serve(engine, [prompt], [128], constraint=grammar),
        FREE: lambda: _serve(engine, [prompt], [128]),
    }
    return timing.in_turns(rivals, rounds)


def cache_perplexity(text: Path, chunks: int = 16) -> None:
    """As perplexity.py scores it."""
    model = _model()
    tokens = pk.models.load_tokenizer(generation.MODEL).encode(text.read_text("utf-8"))
    for format in (None, "int8", "fp8"):
        engine, scores = (
            pk.models.Engine(model, cache_tokens=_CACHE_TOKENS, cache_format=format),
            [],
        )
        for row in np.reshape(tokens[: chunks * CHUNK], (-1, CHUNK)):
            engine.add(row, max_new_tokens=1, prompt_log_probabilities=True)
        while engine.busy:
            for event in engine.step():
                scores += [each.log_probability for each in (event.prompt or ())[SCORED:]]
        print(f"Perplexity with a cache of {format or 'floats'}: {np.exp(-np.mean(scores)):.3f}")
