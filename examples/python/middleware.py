"""ASGI middleware that asks Headgate before each HTTP request. It needs Python 3.11 and httpx."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import httpx

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

log = logging.getLogger(__name__)


@dataclass
class Usage:
    """The handler finds this at scope["headgate"]. If it sets no cost, the estimate stands."""

    cost: int | None = None


@dataclass
class Descriptor:
    entries: dict[str, str]
    # A fixed cost. Without one, it is charged the estimate and then the true cost.
    cost: int | None = None

    def encode(self) -> dict[str, object]:
        entries = [{"key": key, "value": value} for key, value in self.entries.items()]
        return {"entries": entries, "cost": self.cost}


@dataclass
class RateLimit:
    app: Callable[[Scope, Receive, Send], Awaitable[None]]
    # Give it Headgate's base_url, and any token or certificate.
    client: httpx.AsyncClient
    domain: str
    # The descriptor for a request, such as {"tenant": "acme"}.
    entries: Callable[[Scope], dict[str, str]]
    # While Headgate is down, True serves requests without a limit and False answers 503.
    fail_open: bool
    # The cost that is reserved before the handler runs.
    estimate: int = 1
    # The longest wait for each call to Headgate, in seconds.
    deadline: float = 0.25
    # More descriptors, which are checked in the same call.
    also: Callable[[Scope], Iterable[Descriptor]] = lambda _: ()
    _settling: set[asyncio.Task[None]] = field(default_factory=set, init=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        status, headers, reservation = await self._reserve(scope)
        if status != 200:
            await send({"type": "http.response.start", "status": status, "headers": headers})
            return await send({"type": "http.response.body"})

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *headers]
            await send(message)

        usage = scope["headgate"] = Usage()
        try:
            await self.app(scope, receive, send_with_headers)
        finally:
            if reservation:
                # A task of its own goes on if this one is cancelled. The set keeps it alive.
                task = asyncio.create_task(self._settle(reservation, usage.cost))
                self._settling.add(task)
                task.add_done_callback(self._settling.discard)
                await asyncio.shield(task)

    async def _reserve(self, scope: Scope) -> tuple[int, Headers, str | None]:
        """Returns the status and headers for the client, and the reservation if there is one."""
        descriptors = [Descriptor(self.entries(scope)), *self.also(scope)]
        request = {"domain": self.domain, "descriptors": [each.encode() for each in descriptors]}
        try:
            reply = await self._post("/v1/check", request | {"cost": self.estimate, "reserve": True})
            answer = reply.json()
        except (httpx.HTTPError, TimeoutError, ValueError) as error:
            log.warning("Headgate is down: %r", error)
            return (200 if self.fail_open else 503), [], None
        if "allowed" not in answer:
            # A wrong token or a bad request is no outage, so it must not turn the limits off.
            log.error("Headgate rejected the call: %s", reply.text)
            return 500, [], None
        headers = [
            (name.encode(), value.encode())
            for name, value in reply.headers.items()
            if name == "retry-after" or name.startswith("x-ratelimit-")
        ]
        return reply.status_code, headers, answer.get("reservation")

    async def _settle(self, reservation: str, cost: int | None) -> None:
        try:
            reply = await self._post("/v1/settle", {"reservation": reservation, "cost": cost})
            reply.raise_for_status()
        except (httpx.HTTPError, TimeoutError) as error:
            log.warning("The reservation was not settled, and will time out: %r", error)

    async def _post(self, path: str, body: object) -> httpx.Response:
        # httpx's own timeout is for each step, and this one is for the whole call.
        async with asyncio.timeout(self.deadline):
            reply = await self.client.post(path, json=body, timeout=None)
        if reply.is_server_error:
            reply.raise_for_status()
        return reply
