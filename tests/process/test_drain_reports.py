"""What a user is told before a drain, while it lasts and afterwards."""

import compileall
import re

import pytest
from lab import until

LOOPS = """\
import asyncio

def take():
    print("took", flush=True)
    return "an item"

async def slowly(seconds):
    answer = (loop := asyncio.get_running_loop()).create_future()
    loop.call_later(seconds, lambda: answer.done() or answer.set_result(None))
    await answer

async def get_open_orders():
    await slowly(0.005)
    return take()

async def ship(item, seconds=2.5):
    await slowly(seconds)
    print("done", flush=True)

async def orders(ctx):
    while True:
        order = await get_open_orders()
        await ship(order)

async def unsent(ctx):
    while True:
        message = take()
        await ship(message)

async def send_report():
    print("took", flush=True)
    await slowly(2.5)
    print("done", flush=True)

async def reports(ctx):
    while True:
        await send_report()
        await asyncio.sleep(60)

async def step():
    await ship(await get_open_orders(), 0.05)

async def one_line(ctx):
    while True: await step()

async def watch(device):
    while True:
        print("took", flush=True)
        await ship(device, 0.05)
        await asyncio.sleep(1)

async def pollers(ctx):
    await asyncio.gather(*map(watch, range(2000)))

async def ahead(ctx):
    order = await get_open_orders()
    while order:
        await ship(order, 0.05)
        order = await get_open_orders()

async def unsure(ctx):
    while True:
        address = take()
        answer = await asyncio.Future(loop=address and None)
        print(answer)

async def handle(item):
    await asyncio.sleep(60)

async def fetch(free):
    return [take()]

async def consumer(ctx):
    await ctx.consume(fetch, handle, concurrency=1)
"""


def line_of(text):
    return LOOPS[: LOOPS.index(text)].count("\n") + 1


def at_work(lab, worker, *words):
    master = lab.run(worker, "-n", 1, *words)
    until(lambda: "took" in master.log)
    return master


@pytest.fixture(autouse=True)
def loops(lab):
    lab.write("app.py", LOOPS)


@pytest.mark.parametrize("worker", ["orders", "unsent", "reports", "one_line", "pollers"])
def test_each_item_that_was_taken_is_finished(lab, worker):
    master = at_work(lab, f"app:{worker}")
    assert master.stop() == 0
    assert len(re.findall(r"took$", master.log, re.M)) == len(
        re.findall(r"done$", master.log, re.M)
    )
    assert "WARNING" not in master.log


def test_check_says_where_each_loop_would_end(lab):
    said = lab.aproc("check", "app:orders").stdout
    top = line_of("order = await get_open_orders()") - 1
    assert f"app.py:{top} in orders ends at line {top}" in said and f"line {top + 1}" in said
    assert "in a drain" not in lab.aproc("check", "app:consumer").stdout


def test_a_guess_is_a_warning_with_its_line_and_the_cure(lab):
    master = at_work(lab, "app:unsure", "--grace", 6)
    assert master.stop() == 0
    (warning,) = [line for line in master.log.splitlines() if "had to guess" in line]
    assert f"app.py:{line_of('answer = await')} in unsure" in warning and "ctx.job()" in warning


@pytest.mark.parametrize("has_source", [True, False])
def test_a_loop_in_an_installed_package_is_finished_or_warned_of(lab, has_source):
    path = lab.library("installed.py", LOOPS)
    if not has_source:
        compileall.compile_file(path, legacy=True, quiet=1)
        path.unlink()
    lab.write("app.py", "import installed\nasync def worker(ctx):\n    await installed.orders(ctx)")
    master = at_work(lab, "app:worker", "--grace", 8)
    master.stop()
    if has_source:
        assert master.log.count("took") == master.log.count("done")
    else:
        assert "whose source cannot be read" in master.log and "ctx.job()" in master.log


def test_a_stop_names_the_handler_that_it_waits_for(lab):
    master = at_work(lab, "app:consumer", "--grace", 6)
    result = master.ask("stop")
    place = f"app.py:{line_of('async def handle') + 1} in handle"
    assert result.returncode == master.wait() == 1
    assert re.search(rf"waiting for consumer.0 \(PID \d+\) at \S*{place}, for \d", result.stderr)
    assert re.search(rf"is waiting at \S*{place}", master.log)


def test_a_reload_counts_the_old_workers_that_it_leaves_draining(lab):
    master = at_work(lab, "app:consumer")
    result = master.ask("reload")
    assert result.returncode == 0 and "1 old worker is still draining" in result.stdout
    until(lambda: "waiting at app.py" in master.ask("status").stdout)


def test_old_code_that_goes_on_taking_work_fails_the_reload(lab):
    master = at_work(lab, "app:ahead", "--grace", 3)
    result = master.ask("reload")
    assert result.returncode == 1 and "the old code is still taking new work" in result.stderr
    assert "still taking new work" in master.ask("status").stdout
    until(lambda: "is still taking new work" in master.log)


def test_the_services_of_a_lifespan_are_its_own_to_stop(lab):
    lab.app("""
        import contextlib
        from starlette.applications import Starlette

        async def listen():
            while True:
                await asyncio.shield(asyncio.create_task(asyncio.to_thread(time.sleep, 0.25)))

        @contextlib.asynccontextmanager
        async def lifespan(app):
            task = asyncio.create_task(listen())
            yield
            task.cancel()
            note("stopped")

        app = Starlette(lifespan=lifespan)
    """)
    master = lab.run("app:app", "--asgi", "-b", 0, "-n", 1, "--grace", "10m")
    assert master.stop() == 0 and lab.notes("stopped") and "WARNING" not in master.log
