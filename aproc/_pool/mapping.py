"""`Pool.map`: a window of calls that moves along the items."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from aproc._pool.connection import Call

_WIDEST = 128  # calls in the window, for each worker
_BUDGET = 32 << 20  # bytes of arguments and results in the window
_NOTHING: Any = object()


class Items:
    """An iterable, plain or async, that can be asked for an item without waiting."""

    def __init__(self, items: Iterable[Any] | AsyncIterable[Any], chunksize: int) -> None:
        self.ended = False
        self.coming: asyncio.Future[Any] | None = None
        self._plain: Iterator[Any] | None = None
        if isinstance(items, Iterable):
            self._plain = each = iter(items)
            if chunksize > 1:
                self._plain = iter(lambda: list(islice(each, chunksize)), [])
        else:
            self._async = _chunks(items, chunksize) if chunksize > 1 else aiter(items)

    def poll(self) -> Any:
        if self._plain is not None:
            item = next(self._plain, _NOTHING)
        elif self.coming and self.coming.done():
            coming, self.coming = self.coming, None
            item = coming.result()
        else:
            self.coming = self.coming or asyncio.ensure_future(anext(self._async, _NOTHING))
            return _NOTHING
        self.ended = item is _NOTHING
        return item


async def _chunks(items: AsyncIterable[Any], size: int) -> AsyncGenerator[list[Any], None]:
    chunk = []
    async for item in items:
        chunk.append(item)
        if len(chunk) == size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


async def results(
    submit: Callable[[Any], Call],
    cancel: Callable[[Call], None],
    items: Items,
    ordered: bool,
    chunked: bool,
    narrowest: int,
    limit: int,
) -> AsyncGenerator[Any, None]:
    widest = min(_WIDEST * narrowest // 2, limit)
    width = min(narrowest, widest)
    window: dict[asyncio.Future[Any], Call] = {}
    to_yield: deque[asyncio.Future[Any]] = deque()  # the order in which to yield
    arrived = asyncio.Event()
    failure: Exception | None = None

    def on_done(future: asyncio.Future[Any]) -> None:
        to_yield.append(future)
        arrived.set()

    try:
        while window or not items.ended:
            try:
                while len(window) < width and not items.ended:
                    if (item := items.poll()) is _NOTHING:
                        break
                    call = submit(item)
                    window[call.future] = call
                    if ordered:
                        to_yield.append(call.future)
                    else:
                        call.future.add_done_callback(on_done)
            except Exception as error:
                # It is raised only after the results of the items before it.
                failure, items.ended = error, True
            if items.coming and len(window) < width and not (to_yield and to_yield[0].done()):
                await asyncio.wait(
                    [items.coming, *(islice(to_yield, 1) if ordered else window)],
                    return_when="FIRST_COMPLETED",
                )
                continue
            while window and not to_yield:
                arrived.clear()
                await arrived.wait()
            if to_yield:
                result = await to_yield[0]
                size = window.pop(to_yield.popleft()).size
                width = min(width + 1, widest, max(_BUDGET // size, narrowest))
                for each in result if chunked else (result,):
                    yield each
        if failure:
            raise failure
    finally:
        if items.coming:
            items.coming.cancel()
        for call in window.values():
            cancel(call)
