"""grpc.aio's quick start, which never stops its server, under load."""

import signal
import time

import grpc
import pytest
from lab import Load, fixed_port, until

APP = """
    import grpc
    async def say(request, context):
        note("begun")
        await asyncio.sleep(0.05)
        return str(os.getpid()).encode()
    async def worker(ctx):
        server, say_rpc = grpc.aio.server(), grpc.unary_unary_rpc_method_handler(say)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("S", {{"Say": say_rpc}})])
        server.add_insecure_port("127.0.0.1:{port}")
        await server.start()
        ctx.ready()  # or a slow successor is ready by age, before it listens
        note("listening")
        try:
            await server.wait_for_termination()
        finally:
            {clean_up}
"""


def connect(port):
    return grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])


@pytest.mark.parametrize("clean_up", ["pass", "await server.stop(5)"])
def test_a_reload_fails_no_call_that_has_begun(lab, clean_up):
    lab.app(APP.format(port=(port := fixed_port()), clean_up=clean_up))
    master = lab.run("app:worker", "-n", 1)
    lab.noted("listening")
    line, replies = connect(port), []

    def call():
        try:
            return line.unary_unary("/S/Say")(b"", timeout=60, wait_for_ready=True)
        except grpc.RpcError as error:
            # gRPC turns away a call that comes in the instant of any `stop`. The test's last line
            # shows that no such call had begun.
            assert error.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.UNAVAILABLE)

    with line:
        with Load(lambda: replies.append(call()), threads=6):
            for generations in (1, 2, 3):
                until(lambda: len(set(replies) - {None}) == generations)
                assert generations == 3 or master.ask("reload").returncode == 0
        assert master.stop() == 0
    assert len(lab.notes("begun")) == len(replies) - replies.count(None)


@pytest.mark.parametrize("wait", ["{}", "asyncio.gather({})", "asyncio.wait_for({}, 600)"])
def test_the_clean_up_after_the_server_waits_for_other_work(lab, wait):
    lab.app(f"""
        import grpc
        async def consume(state):
            while True:
                item = await asyncio.sleep(0, "item")
                note("taken")
                await wait_for_flag("go")
                await asyncio.sleep(0.3)
                note("done", is_open=state["open"])
        async def serve(server):
            await server.wait_for_termination()
        async def worker(ctx):
            (server := grpc.aio.server()).add_insecure_port("127.0.0.1:0")
            await server.start()
            task = asyncio.create_task(consume(state := {{"open": True}}))
            try:
                await {wait.format("serve(server)")}
            finally:
                state["open"] = False
                task.cancel()
    """)
    master = lab.run("app:worker", "-n", 1)
    lab.noted("taken")
    master.signal(signal.SIGTERM)
    until(lambda: "stopping" in master.log)
    lab.flag("go")
    assert master.wait() == 0
    assert [each.is_open for each in lab.notes("done")] == [True] * len(lab.notes("taken")) != []


def test_an_idle_stream_does_not_fail_the_stop(lab):
    lab.app("""
        import grpc
        news = asyncio.Queue()
        async def watch(request, context):
            yield b"hello"
            while True:
                yield await news.get()
        async def worker(ctx):
            server, watch_rpc = grpc.aio.server(), grpc.unary_stream_rpc_method_handler(watch)
            handler = grpc.method_handlers_generic_handler("S", {"Watch": watch_rpc})
            server.add_generic_rpc_handlers([handler])
            port = server.add_insecure_port("127.0.0.1:0")
            await server.start()
            note("listening", port=port)
            await server.wait_for_termination()
            note("terminated")
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", 10)
    with connect(lab.noted("listening")[0].port) as line:
        stream = line.unary_stream("/S/Watch")(b"", timeout=60)
        assert next(stream) == b"hello"
        assert master.stop() == 0
        with pytest.raises(grpc.RpcError):
            next(stream)
    assert lab.notes("terminated")


@pytest.mark.parametrize("method", ["InAThread", "Download"])
def test_a_call_that_waits_inside_grpc_has_all_of_grace(lab, method):
    lab.app("""
        import grpc, time
        from concurrent.futures import ThreadPoolExecutor
        def in_a_thread(request, context):
            yield b"first"
            while not flag("go"):
                time.sleep(0.02)
            yield from [bytes(1 << 18)] * 200
        async def download(request, context):
            yield b"first"
            for _ in range(200):  # It waits at this `yield` for as long as the client does not read.
                yield bytes(1 << 18)
        async def worker(ctx):
            server = grpc.aio.server(migration_thread_pool=ThreadPoolExecutor(1))
            stream = grpc.unary_stream_rpc_method_handler
            methods = {"InAThread": stream(in_a_thread), "Download": stream(download)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("S", methods)])
            port = server.add_insecure_port("127.0.0.1:0")
            await server.start()
            note("listening", port=port)
            await server.wait_for_termination()
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", 20)
    with connect(lab.noted("listening")[0].port) as line:
        stream = line.unary_stream(f"/S/{method}")(b"", timeout=60)
        assert next(stream) == b"first"
        master.signal(signal.SIGTERM)
        time.sleep(11)  # past half of grace, when an idle stream would be ended
        lab.flag("go")
        assert len(list(stream)) == 200
    assert master.wait() == 0
