"""A worker ends as a Python program does, though it is a fork."""

import gzip
import lzma
import shelve
import zipfile


def test_archives_that_are_left_open_are_completed_as_under_python(lab):
    lab.app("""
        import gzip, io, lzma, shelve, zipfile

        text, packed = gzip.open("text.gz", "wt"), lzma.open("packed.xz", "wb")
        archive = zipfile.ZipFile("archive.zip", "w")
        member = io.TextIOWrapper(archive.open("member", "w"))
        shelf = shelve.open("shelf", writeback=True)

        def job():
            text.write("text"), packed.write(b"packed"), member.write("member")
            shelf["list"] = []
            shelf["list"].append(1)
    """)
    assert lab.aproc("once", "app:job").returncode == 0
    assert gzip.decompress((lab.dir / "text.gz").read_bytes()) == b"text"
    assert lzma.decompress((lab.dir / "packed.xz").read_bytes()) == b"packed"
    with zipfile.ZipFile(lab.dir / "archive.zip") as archive:
        assert archive.read("member") == b"member"
    with shelve.open(str(lab.dir / "shelf")) as shelf:
        assert shelf["list"] == [1]


def test_a_stream_that_a_daemon_thread_is_reading_does_not_hold_up_the_end(lab):
    lab.app("""
        import socket

        ends = socket.socketpair()
        streams = [open(os.pipe()[0], "rb"), ends[0].makefile("rwb")]

        def job():
            for stream in streams:
                threading.Thread(target=stream.readline, daemon=True).start()
            time.sleep(0.2)
    """)
    assert lab.aproc("once", "app:job").returncode == 0


def test_a_daemon_thread_whose_file_is_completed_at_the_end_does_not_complain(lab):
    lab.app("""
        import gzip

        class Journal(gzip.GzipFile):
            def close(self):
                super().close()
                closed.set()
                writer.join()

        def write():
            closed.wait()
            journal.write(b"too late")

        journal, closed = Journal("journal.gz", "wb"), threading.Event()
        writer = threading.Thread(target=write, daemon=True)

        def job():
            journal.write(b"in time")
            writer.start()
    """)
    result = lab.aproc("once", "app:job")
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert gzip.decompress((lab.dir / "journal.gz").read_bytes()) == b"in time"


def test_a_worker_ends_as_a_python_program_does(lab):
    lab.app("""
        import atexit, ctypes, multiprocessing

        def slowly(word):
            time.sleep(0.3)
            print(word, flush=True)

        class Held:
            def __del__(self): print("finalized")

        async def worker(ctx):
            global held
            held = Held()
            threading.Thread(target=slowly, args=["thread"]).start()
            multiprocessing.get_context("fork").Process(target=slowly, args=["child"]).start()
            atexit.register(ctypes.CDLL(None).puts, b"native")
    """)
    result = lab.aproc("run", "app:worker", "-n", 1)
    assert sorted(result.stdout.split()) == ["child", "finalized", "native", "thread"]
