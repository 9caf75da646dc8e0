"""The command line, settings, and the control socket."""

import json
import os
import socket
import stat
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lab import APROC, OUR_TRACEBACK

from aproc._config import values
from aproc._config.settings import GroupSettings, MasterSettings
from aproc._text import redact
from aproc._wire import channel, requests
from aproc.cli import typer_app
from aproc.cli.commands import COMMANDS
from aproc.cli.main import read_plain
from aproc.errors import SettingsError


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("run app", 2, "colon"),
        ("run nowhere:worker", 1, "no module named 'nowhere'"),
        ("run nowhere.py:worker", 1, "no file"),
        ("run app:idel", 1, "did you mean 'idle'"),
        ("run app:plain", 1, "not async"),
        ("run app:bare", 1, "would be given the context"),
        ("run app:api", 1, "--asgi"),
        ("run app:number", 1, "not a function"),
        ("run app:idle --asgi -b 0", 1, "not an ASGI app"),
        ("run app:api --asgi -b 0 --uvicorn acess_log=false", 2, "did you mean 'access_log'"),
        ("run app:idle -n -1", 2, "--count: '-1' must be at least 0"),
        ("run app:idle -n 100000", 2, "at most 1024"),
        ("run app:idle --grace soon", 2, "--grace: 'soon' is not a duration"),
        ("run app:idle --max-memory 512", 2, "write the unit"),
        ("run app:idle --bind 99999", 2, "not an address"),
        ("run app:idle --pidfile /proc/m.pid", 1, "/proc/m.pid"),
        ("run app:idle --pidfile nowhere/m.pid", 1, "No such file"),
        ("run app:idle --log-file nowhere/log", 1, "cannot open the log file"),
        ("run app:idle --chdir nowhere", 1, "cannot enter"),
        ("run app:idle --user nobody-at-all", 2, "user that does not exist"),
        ("run app:idle --cron 61_*_*_*_*", 2, "'61 * * * *' is not a cron expression"),
        ("run app:idle --cron @daily --timezone Mars/Olympus", 2, "Mars/Olympus"),
        ("run app:idle --scale max=4,per_worker=1", 2, "needs backlog_probe"),
        ("run app:idle --singleton -n 2", 2, "count must be 1"),
        ("run app:idle --gracee 1", 2, "--grace"),
        ("run -- no-such-program", 1, "no program 'no-such-program'"),
        ("run", 2, "give a target"),
        ("once ls", 2, "put -- before a program"),
        ("once app:bare --dry-run", 2, "put -- before the job's own"),
        ("once app:bare --timeot 5", 2, "--timeout"),
        ("start app:idle", 2, "use `aproc run`"),
        ("once -- no-such-program", 127, "no program"),
        ("once app:missing", 1, "no attribute 'missing'"),
        ("once app:bare 2027-01-31", 2, "takes (), but would be given 1 argument"),
        ("once app:api x", 2, "takes (scope, receive, send)"),
        ("once app:bare --pidfile app.py", 1, "would be lost"),
        ("run app:idle --pidfile same --log-file same", 2, "different files"),
        ("run app:idle --port 80", 2, "did you mean --bind"),
        ("run app:idle --bind localhost", 2, "--bind: 'localhost' is not"),
        ("run app:idle --cron @reboot", 2, "@daily"),
        ("check -- no-such-program", 1, "no program"),
        ("check app:plain", 1, "not async"),
        ("scale many", 2, "not a whole number"),
    ],
)
def test_bad_input_gets_its_cause_and_leaves_nothing(lab, words, code, cause):
    lab.app("""
        number = 1
        def plain(ctx): pass
        async def bare(): pass
        async def api(scope, receive, send): pass
    """)
    result = lab.aproc(*(w.replace("_*", " *") for w in words.split()))
    assert cause in result.stderr
    assert result.returncode == code
    assert "Traceback" not in result.stderr and not OUR_TRACEBACK.search(result.stderr)
    assert not lab.processes() and not lab.run_files()


@pytest.mark.parametrize(
    "target", ["pkg/main.py:worker", "./pkg/main.py:worker", "pkg.main:worker"]
)
def test_a_target_is_a_module_or_a_path(lab, target):
    lab.write("pkg/__init__.py", "")
    lab.write("pkg/sibling.py", "word = 'found'")
    lab.write("pkg/main.py", "from .sibling import word\nasync def worker(ctx): print(word)")
    assert lab.aproc("run", target, "-n", 1).stdout == "found\n"


def test_a_file_named_like_a_standard_module_runs(lab):
    lab.write("socket.py", "async def worker(ctx): print('mine')")
    command = [sys.executable, "-m", "aproc", "run", "socket.py:worker", "-n", 1]
    assert lab.execute(command).stdout == "mine\n"


def test_help_and_completion(lab):
    assert all(name in lab.aproc("--help").stdout for name in COMMANDS)
    assert "--job-timeout" in lab.aproc("run", "--help").stdout
    asking = {
        "_APROC_COMPLETE": "complete_bash",
        "COMP_WORDS": "aproc run --max-j",
        "COMP_CWORD": "2",
    }
    assert lab.aproc(env=asking).stdout.split() == ["--max-jobs"]


def test_every_setting_has_a_flag():
    flags = {option.key for option in COMMANDS["run"].options}
    assert {*GroupSettings.fields, *MasterSettings.fields} - flags == {"run", "after"}


@settings(max_examples=60)
@given(st.data())
def test_the_quick_reader_agrees_with_typer(data):
    name = data.draw(st.sampled_from(["run", "once", "status", "scale"]))
    word = st.sampled_from(["a:b", "3", "x=y", "", "-1", "--name", "two words"])
    line = [name]
    for option in data.draw(st.lists(st.sampled_from(COMMANDS[name].options), max_size=4)):
        flag, value = (
            data.draw(st.sampled_from([option.flag, option.short or option.flag])),
            data.draw(word),
        )
        forms = [[flag, value], [f"{option.flag}={value}"]] if option.metavar else [[flag]]
        line += data.draw(st.sampled_from(forms)) + data.draw(st.lists(word, max_size=1))
    if quick := read_plain(line):
        assert quick == typer_app.read(line)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *(
            (values.duration, t, v)
            for t, v in {"5": 5, "0.5": 0.5, "500ms": 0.5, "2h": 7200}.items()
        ),
        (values.duration, " 1H 30m ", 5400),
        *((values.size, t, 512 << 20) for t in ("512M", "512MB", "512 mib", "0.5G")),
        (values.address, "8000", "127.0.0.1:8000"),
        (values.address, 8000, "127.0.0.1:8000"),
        (values.address, "[::1]:80", "[::1]:80"),
        (values.address, "./a.sock", "unix:./a.sock"),
        (values.command, "sh -c 'a b' ''", ["sh", "-c", "a b", ""]),
        (redact, "at redis://u:p@ss@h/0?password=x", "at redis://u:***@h/0?password=***"),
    ],
)
def test_values_read_as_people_write_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("text", ["1h30", "1,5", "-1", "nan", "inf", "", True, float("nan"), [1]])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        values.duration(text)


ANYTHING = st.recursive(
    st.text(max_size=12)
    | st.text("0123456789.msMGBh:[]=,/ ", max_size=12)
    | st.integers()
    | st.floats()
    | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)


@settings(max_examples=1500)
@given(st.sampled_from(sorted(GroupSettings.fields)), ANYTHING)
def test_any_value_is_parsed_for_good_or_refused_by_name(key, value):
    try:
        parsed = GroupSettings.parse({key: value}, str)
    except SettingsError as error:
        assert str(error).startswith(key)
    else:
        assert json.dumps(GroupSettings.parse(parsed, str)) == json.dumps(parsed) or not parsed[key]


@given(st.lists(st.binary(max_size=40) | st.sampled_from([b"\n", b'{"op":"stop"}\n', b"[" * 5000])))
def test_messages_do_not_depend_on_how_the_bytes_arrive(pieces):
    decoder = channel.Decoder(requests.REQUESTS)
    piecemeal = [message for piece in pieces for message in decoder.feed(piece)]
    assert piecemeal == channel.Decoder(requests.REQUESTS).feed(b"".join(pieces))
    assert all(isinstance(message, requests.Stop | channel.Malformed) for message in piecemeal)


def test_the_control_socket_is_private_and_survives_any_request(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 1)
    (path,) = lab.run_dir.glob("*.sock")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(lab.run_dir.stat().st_mode) == 0o700
    asked = st.fixed_dictionaries(
        {"op": st.sampled_from(["scale", "nonsense", 5]), "count": ANYTHING, "group": ANYTHING}
    )

    @given(
        st.binary(max_size=50) | st.just(b"x" * 10**6) | asked.map(lambda r: json.dumps(r).encode())
    )
    def check(request):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(str(path))
            try:
                sock.sendall(request + b"\n")
                with sock.makefile("rb") as replies:
                    assert b'"done"' not in replies.read()
            except ConnectionError:
                pass

    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(path))
        check()
        assert len(master.pids()) == 1
        assert master.stop() == 0


def test_each_process_imports_only_its_own_part(lab):
    lab.app("async def worker(ctx): print(*sys.modules)")
    result = lab.aproc("run", "app:worker", "-n", 1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not [
        name for name in result.stdout.split() if name.startswith(("aproc._master", "aproc.cli"))
    ]
    assert " typer" not in result.stderr
    probe = lab.aproc("health", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert " asyncio" not in probe.stderr and " aproc._host.instance" in probe.stderr


def test_windows_gets_one_clear_line(lab):
    result = lab.execute([sys.executable, "-c", "import sys; sys.platform = 'win32'; import aproc"])
    assert result.returncode == 1
    assert result.stderr.count(os.linesep) == 1 and "Windows" in result.stderr


def test_a_full_disk_under_stdout_is_an_error(lab):
    result = lab.execute(["sh", "-c", '"$0" list --json >/dev/full', *APROC])
    assert result.returncode == 1 and result.stderr.endswith("No space left on device\n")
    assert "Traceback" not in result.stderr
