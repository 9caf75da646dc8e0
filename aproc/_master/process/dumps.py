"""Getting a worker's stacks, even when it is blocked."""

import asyncio
from collections.abc import Callable

from aproc._wire import signals

_ANSWER_TIMEOUT = 0.4


class StackReader:
    """Asks one worker for its stacks, and collects the answer."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._heard = asyncio.Event()
        self._reading = asyncio.Lock()

    def hear(self, text: str) -> None:
        if self._reading.locked() and len(self._lines) < 2000:
            self._lines.append(text[:100_000].rstrip())
            self._heard.set()

    async def read(self, send_signal: Callable[[int], None]) -> str:
        async with self._reading:
            self._lines = []
            # Python's own handler knows the tasks and the source lines, but cannot run while C
            # code holds the GIL. faulthandler can, and writes line by line with no end mark.
            send_signal(signals.STACKS)
            if not await self._more(_ANSWER_TIMEOUT):
                send_signal(signals.RAW_STACKS)
                if await self._more(_ANSWER_TIMEOUT):
                    while await self._more(0.05):
                        pass
            return "\n".join(self._lines) or "(it did not answer)"

    async def _more(self, wait: float) -> bool:
        self._heard.clear()
        try:
            async with asyncio.timeout(wait):
                return await self._heard.wait()
        except TimeoutError:
            return False
