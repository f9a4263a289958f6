"""The simulated engine behind vLLM's routes. Like vLLM it coerces types, and trusts whoever has the key."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import trio
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from llmflow.simulator import answers
from llmflow.simulator.answers import Json
from llmflow.simulator.engine import Engine, Generation
from llmflow.wire.asgi import call_asgi
from llmflow.wire.calls import ServerOptions
from llmflow.wire.server import Server, open_listener
from llmflow.wire.watch import Watch

Tokens = trio.MemoryReceiveChannel[tuple[int, int]]  # a choice's index, and its count of tokens so far


@dataclass(frozen=True)
class SimulatorOptions:
    model: str = "simulated"
    slots: int = 64
    kv_tokens: int = 1 << 20
    block_size: int = 16
    max_model_len: int = 32_768
    step: float = 0.02  # seconds for each token
    usual_answer: int = 13  # tokens, when the request sets no limit
    key: str | None = None


class _StreamOptions(BaseModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Body(BaseModel):
    model: str
    messages: list[Any] | None = None
    prompt: list[int] | list[list[int]] | str | list[str] | None = None
    input: list[int] | list[list[int]] | str | list[str] | None = None
    n: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    priority: int = 0
    cache_salt: str | None = None
    dimensions: int = Field(8, ge=1, le=8192)
    encoding_format: str = "float"


class _Rejected(Exception):
    def __init__(self, status: int, kind: str, message: str, param: str) -> None:
        self.response = JSONResponse(answers.error(status, kind, message, param), status)


class Simulator:
    def __init__(self, options: SimulatorOptions) -> None:
        self.options = options
        self.engine = Engine(options.slots, options.kv_tokens // options.block_size, options.block_size)
        self.url = ""
        self.hung = False  # the engine stops, and the routes go on answering
        self._work = trio.Event()

    async def run_engine(self) -> None:
        while True:
            await self._work.wait()
            due = trio.current_time()
            while self.engine.running or self.engine.waiting:
                due = max(due + self.options.step, trio.current_time())
                await trio.sleep_until(due)
                if not self.hung:
                    self.engine.step()
            self._work = trio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, options = Request(scope, receive), self.options
        response: Response | None
        match scope["method"], scope["path"]:
            case _, path if path.startswith("/v1") and not self._has_key(request):
                response = JSONResponse({"error": "Unauthorized"}, 401)
            case "GET", "/health":
                response = Response()
            case "GET", "/metrics":
                response = PlainTextResponse(answers.metrics(options.model, self.engine))
            case "GET", "/v1/models":
                response = JSONResponse(answers.models(options.model, options.max_model_len))
            case "POST", "/v1/chat/completions" | "/v1/completions" | "/v1/embeddings":
                try:
                    response = await self._infer(request, send)
                except _Rejected as rejected:
                    response = rejected.response
            case _:
                response = JSONResponse({"detail": "Not Found"}, 404)
        if response:
            await response(scope, receive, send)

    def _has_key(self, request: Request) -> bool:
        return not self.options.key or request.headers.get("authorization") == f"Bearer {self.options.key}"

    async def _infer(self, request: Request, send: Send) -> Response | None:
        """Returns None once it has streamed."""
        body, model = await self._read(request), self.options.model
        route = request.scope["path"]
        if route == "/v1/embeddings":
            prompts = self._prompts(body.input, "input")
            with self._generating(body, prompts, 1, 0) as (_, tokens):
                for _ in prompts:
                    await tokens.receive()
            return JSONResponse(answers.embeddings(model, prompts, body.dimensions, body.encoding_format == "base64"))

        with suppress(ValueError):
            body.priority = int(request.headers.get("x-vllm-priority", ""))
        if chat := route == "/v1/chat/completions":
            conversation = body.messages and msgspec.json.encode(body.messages).decode()
            prompts = self._prompts(conversation or None, "messages")
            limit = body.max_completion_tokens or body.max_tokens or self.options.usual_answer
        else:
            prompts, limit = self._prompts(body.prompt, "prompt"), body.max_tokens or 16
        if limit > self.options.max_model_len:
            message = f"max_tokens={limit} is more than max_model_len={self.options.max_model_len}."
            raise _Rejected(400, "BadRequestError", message, "max_tokens")
        with self._generating(body, prompts, body.n or 1, limit) as (generations, tokens):
            completion = answers.Completion(model, chat, generations, body.n or 1)
            total = sum(generation.max_tokens for generation in generations)
            if body.stream:
                await _stream(completion, tokens, total, body.stream_options or _StreamOptions(), send)
                return None
            for _ in generations:
                await tokens.receive()
        return JSONResponse(completion.whole())

    async def _read(self, request: Request) -> _Body:
        try:
            body = _Body.model_validate_json(await request.body())
        except ValidationError as invalid:
            first = invalid.errors()[0]
            raise _Rejected(400, "Bad Request", first["msg"], ".".join(map(str, ("body", *first["loc"][:1])))) from None
        if body.model != self.options.model:
            raise _Rejected(404, "NotFoundError", f"The model `{body.model}` does not exist.", "model")
        return body

    def _prompts(self, given: str | list[Any] | None, name: str) -> list[list[int]]:
        if not given:
            raise _Rejected(400, "Bad Request", f"{name} is required.", f"body.{name}")
        several = isinstance(given, list) and not isinstance(given[0], int)
        items: list[Any] = list(given) if several else [given]
        prompts = [answers.tokenize(item) if isinstance(item, str) else item for item in items]
        if (longest := max(map(len, prompts))) >= self.options.max_model_len:
            message = f"The prompt has {longest} tokens, and the context holds {self.options.max_model_len}."
            raise _Rejected(400, "BadRequestError", message, "input_tokens")
        return prompts

    @contextmanager
    def _generating(
        self, body: _Body, prompts: list[list[int]], choices: int, limit: int
    ) -> Iterator[tuple[list[Generation], Tokens]]:
        """Leaving the block aborts what is left, as a closed connection does."""
        sender, tokens = trio.open_memory_channel[tuple[int, int]](math.inf)

        def on_token(generation: Generation) -> None:
            if body.stream or generation.finished:
                sender.send_nowait((generations.index(generation), generation.generated))

        generations = [
            Generation(
                prompt,
                min(limit, self.options.max_model_len - len(prompt)),
                on_token,
                body.priority,
                body.cache_salt,
            )
            for prompt in prompts
            for _ in range(choices)
        ]
        for generation in generations:
            self.engine.add(generation)
        self._work.set()
        try:
            yield generations, tokens
        finally:
            for generation in generations:
                if not (generation.finished and generation.generated):
                    self.engine.abort(generation)


async def _stream(
    completion: answers.Completion, tokens: Tokens, total: int, wants: _StreamOptions, send: Send
) -> None:
    async def emit(chunks: list[Json]) -> None:
        events = b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
        await send({"type": "http.response.body", "body": events, "more_body": True})

    running_usage = wants.include_usage and wants.continuous_usage_stats
    headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await emit([])  # the head goes at once, even from the queue
    for sent in range(total):
        chunk = completion.token_chunk(*await tokens.receive(), running_usage)
        if sent == total - 1 and not wants.include_usage:
            chunk["system_fingerprint"] = answers.FINGERPRINT
        await emit([chunk] if sent else [*completion.opening_chunks(running_usage), chunk])
    if wants.include_usage:
        await emit([completion.usage_chunk()])
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


@asynccontextmanager
async def open_simulator(options: SimulatorOptions, port: int = 0) -> AsyncIterator[Simulator]:
    """Serve on loopback."""
    simulator, watch = Simulator(options), Watch()
    with open_listener("127.0.0.1", port) as listener:
        simulator.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch.run)
            nursery.start_soon(simulator.run_engine)
            nursery.start_soon(
                Server(partial(call_asgi, simulator), watch, ServerOptions(idle_timeout=5)).serve, listener
            )
            yield simulator
            nursery.cancel_scope.cancel()
