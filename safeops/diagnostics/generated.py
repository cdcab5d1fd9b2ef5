"""Saves and shows the code that inductor generated."""

from io import StringIO
from pathlib import Path

from safeops.diagnostics.places import printable
from safeops.diagnostics.report import Recorder


def save(recorder: Recorder, folder: Path) -> None:
    """Inductor names a file by its content, so no other file is overwritten."""
    files = dict(recorder.code)  # a daemon thread may still be adding to it
    try:
        folder.mkdir(parents=True, exist_ok=True)  # the program may have removed it
        for path, code in files.items():
            (folder / path.name).write_text(code, encoding="utf-8")
    except OSError as error:
        recorder.miss("code_paths", f"the code couldn't be saved in --code-dir ({error}).")
    else:
        recorder.code = {folder / path.name: code for path, code in files.items()}
        recorder.report.code_paths[:] = recorder.code


def render(files: dict[Path, str], *, terminal: bool) -> str:
    from rich.console import Console
    from rich.syntax import Syntax
    from rich.text import Text

    console = Console(file=(shown := StringIO()), force_terminal=terminal or None, soft_wrap=True)
    for path, code in files.items():
        console.print(Text(f"# {printable(str(path))}", style="bold"))
        # Kernels are strings in a Python file: Triton in Python, or C++.
        for n, part in enumerate(printable(code, keep="\n\t").split("'''")):
            language = "cpp" if n % 2 and "#include" in part else "python"
            text = Syntax("", language, theme="ansi_dark").highlight(part)
            if not part.endswith("\n"):
                text.remove_suffix("\n")  # the lexer's
            console.print(Text("'''" * (n > 0)) + text, end="")
        console.print()
    return shown.getvalue()
