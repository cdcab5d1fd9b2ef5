import json
import py_compile
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest
import torch

from safeops.diagnostics.cli import main

CLEAN = "import torch\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(2))\n"
BROKEN = CLEAN.replace("x + 1", "x + x.sum().item()")
LOOP = CLEAN.replace("x + 1", "[x + n for n in range(10**9)]")
OFF = "import torch, safeops._compat.hooks as hooks\nhooks.counts = None\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="program.py"):
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_text(text)
        return name

    return write


@pytest.mark.parametrize(
    ("program", "status", "words"),
    [
        (CLEAN, 0, "0 findings in 1 graph."),
        (CLEAN + "raise SystemExit(0)", 0, "0 findings"),
        ("", 0, "Nothing was compiled"),
        (BROKEN, 1, "graph_break"),
        (BROKEN + "1 / 0", 1, "The program didn't finish."),
        (LOOP, 1, "past max_nodes=50"),
        (OFF, 3, "Not checked"),
        (CLEAN + "raise SystemExit(7)", 4, "The program didn't finish."),
        (CLEAN + "raise KeyboardInterrupt", 4, "0 findings in 1 graph."),
        ("def", 4, "The program didn't finish."),
    ],
    ids=range(10),
)
def test_exit_status(program, status, words, script, capsys, monkeypatch):
    from safeops._compat import hooks

    monkeypatch.setattr(hooks, "counts", hooks.counts)  # OFF replaces it
    assert main(["--max-nodes", "50", script(program)]) == status
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("name", ["program", "runpy_tools/program", "my_runpy"])
@pytest.mark.parametrize("as_module", [False, True])
def test_a_traceback_starts_in_the_program(name, as_module, script, capsys):
    file = script("1 / 0", f"{name}.py")
    main(["-m", name.replace("/", ".")] if as_module else [file])
    lines = capsys.readouterr().err.splitlines()
    assert file in lines[1]
    assert lines[-1].startswith("ZeroDivisionError")


@pytest.mark.parametrize("name", ["pytorch/optim/a.py", "eval_with_key/a.py", "on_device.py"])
def test_a_path_that_resembles_torchs_is_the_users(name, script, capsys):
    assert main(["--json", script(BROKEN, name)]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [x["file"] for x in found["findings"]] == [str(Path(name).absolute())]
    assert found["unchecked"] == {}


ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"


@pytest.mark.parametrize(
    "ending",
    [
        f"raise ValueError({ESCAPE!r})",
        f"1 / 0  # {ESCAPE}",
        f"def  # {ESCAPE}",
        f"error = KeyError(); error.add_note({ESCAPE!r}); raise OSError from error",
        f"raise ExceptionGroup('', [ValueError({ESCAPE!r})])",
        f"raise SystemExit(type('Odd', (), {{'__repr__': lambda _: {ESCAPE!r}}})())",
    ],
    ids=["message", "source", "syntax", "note", "group", "exit"],
)
def test_a_failure_is_shown_as_text(ending, script, capsys):
    assert main([script(ending)]) == 4
    assert ascii(ESCAPE)[1:-1] in capsys.readouterr().err


def test_paths_and_code_are_shown_as_text(script, capsys):
    comment = f"import torch._inductor.graph as x\nx.GraphLowering.save_output_code({ESCAPE!r})"
    program = script(f"{BROKEN[:-1]}  # {ESCAPE}\n{comment}", f"{ESCAPE}.py")
    assert main(["--show-code", "--code-dir", ESCAPE, program]) == 1
    shown = capsys.readouterr().out
    assert shown.count(ascii(ESCAPE)[1:-1]) == 4  # the code and the finding, and each one's path
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("program", ["app", "app.pyz", "app.pyc"])
def test_whatever_python_can_run(program, script, capsys):
    source = script("import sys\nprint(__name__, sys.argv, __file__[0])", "app/__main__.py")
    zipapp.create_archive("app")
    py_compile.compile(source, "app.pyc")
    assert main([program, "x"]) == 0
    assert capsys.readouterr().out.startswith(f"__main__ {[program, 'x']} /\n")


@pytest.mark.parametrize("command", [["tool/run.py"], ["-m", "tool.run"]])
def test_the_program_runs_as_under_python(command, script, capsys):
    script("NAME = 'sibling'", "tool/sibling_of_run.py")
    source = "sibling_of_run" if len(command) == 1 else "tool.sibling_of_run"
    script(f"import sys, {source} as x\nprint(__name__, x.NAME, sys.argv[1:])", "tool/run.py")
    arguments, before = ["--json", "-m", "--", "a b"], (sys.argv[:], sys.path[:])
    assert main([*command, *arguments]) == 0
    assert capsys.readouterr().out.startswith(f"__main__ sibling {arguments}\n")
    assert (sys.argv, sys.path) == before


@pytest.mark.thorough
def test_json_is_all_that_stdout_holds(script):
    noise = "import atexit, os\nprint('mine')\nos.system('echo a child')\n"
    program = script(BROKEN + noise + "atexit.register(print, 'at exit')")
    command = [sys.executable, "-m", "safeops.diagnostics", "--json", program]
    process = subprocess.run(command, capture_output=True, text=True)
    found = json.loads(process.stdout)
    assert process.returncode == 1
    assert {"mine", "a child", "at exit"} <= set(process.stderr.splitlines())
    assert [(x["kind"], x["line"]) for x in found["findings"]] == [("graph_break", 2)]
    assert (found["format_version"], found["unchecked"], found["program_failed"]) == (1, {}, False)


def test_code_is_shown_as_it_is_and_saved(script, capsys):
    program = script(CLEAN.replace(", backend='eager'", "") + "import os\nos.chdir('..')")
    folder = Path("new/code").resolve()
    assert main(["--show-code", "--code-dir", "new/code", program]) == 0
    (saved,) = folder.iterdir()
    shown = capsys.readouterr().out
    assert "#include" in shown
    assert saved.read_text() in shown


REMOVES_CODE = """
import shutil, torch._inductor.utils
with torch._inductor.utils.fresh_cache():
    torch._inductor.graph.GraphLowering.save_output_code("kernel = 1")
shutil.rmtree("code")
"""


def test_code_outlasts_its_folder_and_inductors_cache(script, capsys):
    assert main(["--show-code", "--code-dir", "code", script(BROKEN + REMOVES_CODE)]) == 1
    assert [path.read_text() for path in Path("code").iterdir()] == ["kernel = 1"]
    assert "kernel = 1" in capsys.readouterr().out


def test_code_that_cant_be_saved_makes_the_check_incomplete(script, capsys):
    program = script(CLEAN + REMOVES_CODE + "open('code', 'w').close()")
    assert main(["--code-dir", "code", program]) == 3
    assert "couldn't be saved in --code-dir" in capsys.readouterr().out


def test_code_is_highlighted_on_a_terminal(script, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    main(["--show-code", script(CLEAN.replace(", backend='eager'", ""))])
    assert "mvoid\x1b[" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "expected a script"),
        (["-m"], "expected a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["-m", "no_such_module.x"], "no module"),
        (["-m", ".relative"], "no module"),
        (["--max-nodes", "0", "program.py"], "from 1 up"),
        (["--code-dir", "program.py", "program.py"], "must be a folder"),
        (["--repro=", "program.py"], "must be a folder"),
        (["--repro", "program.py"], "must be a folder"),
        (["--repro-data", "program.py"], "needs --repro"),
    ],
)
def test_bad_usage_is_refused_before_the_program_runs(arguments, words, script, capsys):
    script("open('ran', 'w')")
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert words in capsys.readouterr().err
    assert not Path("ran").exists()


def test_installing_the_hooks_asks_nvml_so_that_forks_can_still_use_the_gpu(monkeypatch, tmp_path):
    from safeops._compat import hooks

    def output_code(patcher, found):
        by_nvml.append(torch.cuda._nvml_based_avail())

    by_nvml, program = [], tmp_path / "program.py"
    monkeypatch.setattr(hooks, "output_code", output_code)
    program.write_text("")
    main([str(program)])
    assert by_nvml == [True]
    assert not torch.cuda._nvml_based_avail()
