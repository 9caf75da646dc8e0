"""The work that the chaos test gives a service, and the accounts of what became of it."""

import itertools
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPException

from lab import Load, get, until
from service import HANG_LIMIT


def meets(began, ended, spans):
    return any(began <= end and start <= ended for start, end in spans)


class Traffic:
    def __init__(self, service, faults):
        self._service = service
        self._lab = service.lab
        self._faults = faults
        self._requests = itertools.count()
        self._failures = {}
        self._items = []  # when each was produced
        self._letters = 0

    @contextmanager
    def flowing(self):
        with ExitStack() as loads:
            for group in self._service.ports:
                loads.enter_context(Load(partial(self._request, group), threads=2))
            loads.enter_context(Load(self._produce, threads=1))
            loads.enter_context(Load(self._post, threads=1))
            yield

    def _request(self, group):
        path, began = f"/{next(self._requests)}", time.monotonic()
        try:  # a stopped group keeps its clients waiting
            assert get(self._service.ports[group], path, timeout=300) == (200, "ok")
        except (OSError, HTTPException) as error:
            self._failures[path] = group, began, time.monotonic(), repr(error)
            time.sleep(0.02)

    def _produce(self):
        with self._faults.producing:
            self._service.cluster.primary.client.xadd("items", {"number": len(self._items)})
            self._items.append(time.monotonic())
        time.sleep(0.01)

    def _post(self):
        self._lab.write(f"posted/{self._letters}", "")
        self._letters += 1
        time.sleep(0.15)

    def wait_until_taken(self):
        until(lambda: not self._service.cluster.primary.client.xlen("items"), HANG_LIMIT)
        until(lambda: not any((self._lab.dir / "posted").iterdir()), HANG_LIMIT)

    def check_requests(self):
        """None fails, unless its worker was killed."""
        readers = {note.path: note.pid for note in self._lab.notes("request")}
        for path, (group, began, ended, error) in self._failures.items():
            story = f"{path} to {group} got {error} between {began} and {ended}"
            if path in readers:
                assert readers[path] in self._faults.killed, f"{story}, from {readers[path]}"
            else:
                assert meets(began, ended, self._faults.outages[group]), f"{story}, unread"
        cut_off = len(self._failures.keys() & readers)
        return f"{len(readers)} requests read, {cut_off} cut off by a kill"

    def check_items(self):
        """Each is handled, and again only if a kill or a failover took its acknowledgement."""
        handlings = defaultdict(list)
        for note in self._lab.notes("item"):
            handlings[note.number].append(note)
        assert handlings.keys() == set(range(len(self._items)))
        repeats = [pair for notes in handlings.values() for pair in itertools.pairwise(notes)]
        for first, again in repeats:
            assert first.pid in self._faults.killed or meets(
                self._items[first.number], again.at, self._faults.failovers
            ), f"an item was handled twice: {first}, {again}"
        return f"{len(self._items)} items, none lost, {len(repeats)} handled again"

    def check_letters(self):
        """The plain loop finishes each that it takes, unless its worker was killed."""
        names = (path.name.split("-") for path in (self._lab.dir / "taken").iterdir())
        takers = {int(number): int(pid) for number, pid in names}
        assert takers.keys() == set(range(self._letters))
        done = {note.number for note in self._lab.notes("letter")}
        losers = Counter(pid for number, pid in takers.items() if number not in done)
        assert losers <= Counter(self._faults.killed), "a worker lost a letter, or a killed one two"
        return f"{self._letters} letters, {losers.total()} lost to a kill"
