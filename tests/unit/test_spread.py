"""The two rules of spreading, on a real board and a clock that the test moves."""

import os

import pytest

from aproc._child.http import spreading
from aproc._host import system
from aproc._wire import board


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(spreading, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def group(clock):
    fd = system.nameless_file()
    os.ftruncate(fd, board.SIZE)
    shared, rows = board.Board(fd), iter(range(board.ROWS))
    os.close(fd)

    def join(*counts, generation=1):
        workers = []
        for count in counts:
            shared.clear(row := next(rows))
            shared.row(row)[board.HEARTBEAT] = clock[0] + 2
            workers.append(worker := spreading.Spread(shared.row(row), shared, generation))
            worker.join()
            for connection in range(count):
                worker.hold(connection)
        return workers

    return join


def test_only_the_workers_with_the_fewest_take_a_connection(group):
    assert [each.may_take() for each in group(2, 1, 1)] == [False, True, True]


def test_a_worker_that_lets_a_connection_lie_delays_one_by_5_ms_and_the_next_not_at_all(
    group, clock
):
    ours, _ = group(3, 0)
    assert not ours.may_take()
    clock[0] += 0.005
    assert ours.may_take() and ours.may_take()
    clock[0] += 1
    assert not ours.may_take()


def test_another_generation_and_a_worker_that_has_left_do_not_count(group):
    ours, leaver = group(3, 0)
    group(0, generation=2)
    leaver.leave()
    assert ours.may_take() and not ours.should_shed()


def test_connections_in_use_count_before_those_that_are_only_held(group):
    hoarder, busy = group(50, 2)
    hoarder.unused.update(range(50))
    hoarder.publish()
    assert hoarder.may_take() and not busy.may_take()


@pytest.mark.parametrize(
    ("counts", "shed"), [((2, 1), 0), ((3, 1), 1), ((105, 100), 0), ((800, 0), 100), ((3, 5, 1), 0)]
)
def test_a_worker_sheds_only_what_is_well_over_its_share(group, counts, shed):
    ours = group(*counts)[0]
    assert sum(ours.should_shed() for _ in range(1000)) == shed


def test_nothing_is_shed_for_a_worker_that_is_blocked(group, clock):
    (_,) = group(0)
    clock[0] += 3
    (ours,) = group(10)
    assert not ours.should_shed()


def test_nobody_waits_while_connections_end_as_soon_as_they_come(group, clock):
    ours, _ = group(3, 0)
    for _ in range(20):
        ours.hold("brief")
        ours.release("brief")
    assert ours.may_take()
    clock[0] += 1
    assert not ours.may_take()
