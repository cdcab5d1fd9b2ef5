"""safeops-check as a process: each way for a program to end, or to break its output."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
slow = pytest.mark.slow  # each process takes seconds to import dynamo

PRELUDE = """
import atexit, os, signal, sys, threading, torch

def work(name, body="x + x.sum().item()"):
    function = eval(compile(f"lambda x: {body}", name, "eval"))
    torch.compile(function, backend="eager")(torch.ones(2))

def after_the_last_line(function, *arguments):
    def run():
        threading.main_thread().join()
        function(*arguments)
    threading.Thread(target=run).start()
"""


@pytest.fixture
def check(tmp_path):
    def run(program, *flags, **options):
        (tmp_path / "program.py").write_text(PRELUDE + dedent(program), encoding="utf-8")
        command = [sys.executable, "-m", "safeops.diagnostics", *flags, "program.py"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.run(command, cwd=tmp_path, text=True, timeout=300, **options)

    return run


def outcome(process):
    """The status, the names of the work that drew a finding, and whether the program failed."""
    found = json.loads(process.stdout)
    names = sorted(Path(finding["file"]).name for finding in found["findings"])
    return process.returncode, names, found["program_failed"]


def test_work_after_the_last_line_is_watched(check):
    program = """
        import pickle
        from concurrent.futures import ThreadPoolExecutor

        class Mine: ...

        def late():
            pickle.dumps(Mine)
            work(sys.argv[0])

        work("first", "x + 1")  # torch 2.11 crashes if the thread that compiled first has ended
        after_the_last_line(late)
        pool = ThreadPoolExecutor(1)
        pool.submit(work, "executor")
        atexit.register(work, "atexit")
        threading.Thread(target=signal.pause, daemon=True).start()
    """
    assert outcome(check(program, "--json")) == (1, ["atexit", "executor", "program.py"], False)


@slow
def test_a_file_that_was_left_open_is_written(check, tmp_path):
    assert check("log = open('log', 'w'); log.write('kept')").returncode == 0
    assert (tmp_path / "log").read_text() == "kept"


KILL = "os.kill(os.getpid(), signal.{}); threading.Event().wait()".format
FOREVER = "threading.Thread(target=threading.Event().wait).start(); "


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ending", "failed"),
    [
        (FOREVER + "atexit.register(work, 'skipped'); os._exit(0)", False),
        (FOREVER + KILL("SIGTERM"), True),
        pytest.param("after_the_last_line(os._exit, 9)", True, marks=slow),
        pytest.param("atexit.register(os._exit, 0)", False, marks=slow),
        pytest.param(KILL("SIGHUP"), True, marks=slow),
        pytest.param(KILL("SIGINT"), True, marks=slow),
        pytest.param("os.execlp('true', 'true')", False, marks=slow),
    ],
    ids=["_exit", "SIGTERM", "_exit in a thread", "_exit at exit", "SIGHUP", "SIGINT", "exec"],
)
def test_a_finding_outlasts_an_abrupt_end(ending, failed, check):
    program = f"signal.signal(signal.SIGINT, signal.default_int_handler)\nwork('a')\n{ending}"
    assert outcome(check(program, "--json")) == (1, ["a"], failed)


@slow
@pytest.mark.parametrize("ending", ["os._exit(0)", "os.execv('/bin/true', ['true'])"])
def test_an_end_inside_a_compiled_function_isnt_traced(ending, check):
    process = check(f"torch.compile(lambda x: [x + 1, {ending}], backend='eager')(torch.ones(2))")
    assert process.returncode == 1
    assert "1 finding in 1 graph" in process.stdout
    assert "getpid" not in process.stdout + process.stderr
    assert "\n  In " not in process.stdout


@slow
def test_ctrl_c_ends_the_wait_for_threads(check):
    program = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {FOREVER}
        after_the_last_line(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
    """
    assert outcome(check(program, "--json")) == (4, [], True)


@slow
def test_the_programs_own_signal_handler_decides(check):
    program = """
        earlier = signal.signal(signal.SIGTERM, lambda *arguments: earlier(*arguments))
        signal.raise_signal(signal.SIGTERM)
        work("afterwards")
    """
    assert outcome(check(program, "--json")) == (1, ["afterwards"], False)


@pytest.mark.thorough
def test_an_exception_in_a_thread_is_a_failure_and_is_shown_as_text(check):
    process = check("threading.Thread(target=getattr, args=(0, '\\x1b'), name='\\x1b').start()")
    assert process.returncode == 4
    assert "Exception in thread \\x1b:" in process.stderr
    assert "\x1b" not in process.stderr


@pytest.mark.thorough
def test_forks_end_as_they_would_and_only_the_parent_reports(check):
    program = """
        def status_of(child):
            if (pid := os.fork()) == 0:
                return child()
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        statuses, parent = [], os.getpid()
        for child in (
            lambda: os._exit(5),
            lambda: sys.exit(6),
            lambda: 1 / 0,
            lambda: signal.raise_signal(signal.SIGTERM),
            lambda: os.execlp("false", "false"),
            lambda: work("child"),  # and then runs off the last line
        ):
            if os.getpid() == parent:
                status_of(child)
        assert os.getpid() != parent or statuses == [5, 6, 1, -signal.SIGTERM, 1, 0], statuses
    """
    process = check(program, "--json")
    assert outcome(process) == (3, [], False), process.stderr
    assert list(json.loads(process.stdout)["unchecked"]) == ["child processes"]


@slow
def test_a_daemon_thread_that_is_still_compiling(check):
    program = """
        def backend(graph, _):
            compiling.set()
            threading.Event().wait()

        compiling, function = threading.Event(), torch.compile(lambda x: x + 1, backend=backend)
        threading.Thread(target=function, args=[torch.ones(2)], daemon=True).start()
        compiling.wait()
        os._exit(0)
    """
    process = check(program)
    assert process.returncode == 3
    assert "Not checked, threads" in process.stdout


@pytest.mark.thorough
@pytest.mark.parametrize(
    "damage",
    [
        "sys.stdout.close(); sys.stderr.close(); os.close(1); os.close(2)",
        pytest.param("sys.stdout = sys.stderr = object()", marks=slow),
        pytest.param("os.dup2(os.open(os.devnull, os.O_WRONLY), 1)", marks=slow),
        "os.closerange(3, 256); files = [open('log', 'a') for _ in range(20)]",
    ],
    ids=["closed", "replaced", "redirected", "descriptors reused"],
)
def test_the_report_reaches_a_damaged_ascii_stdout(damage, check, tmp_path):
    (tmp_path / "log").touch()
    process = check(f"work('é')\n{damage}\n1 / 0", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert process.returncode == 1
    assert "At \\xe9:1" in process.stdout
    assert "ZeroDivisionError" in process.stderr
    assert not (tmp_path / "log").read_text()


@pytest.mark.thorough
def test_a_broken_pipe_sends_the_report_to_stderr(check):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as stdout:
        environment = os.environ | {"PYTHONUNBUFFERED": ""}
        process = check("work('a'); print('buffered')", stdout=stdout, env=environment)
    assert process.returncode == 1
    assert "graph_break" in process.stderr


@slow
def test_json_with_no_stdout_is_no_clean_run(check):
    process = check("work('a', 'x + 1')", "--json", preexec_fn=lambda: os.close(1))
    assert process.returncode == 3
    assert '"graphs": 1' in process.stderr
