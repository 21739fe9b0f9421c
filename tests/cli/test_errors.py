import pytest
import typer
from typer.testing import CliRunner

from pointattn.cli import app
from pointattn.cli.errors import OneLineErrors
from pointattn.version import __version__
from tests.support import run_python


def run_raising(error):
    failing = typer.Typer(cls=OneLineErrors, callback=lambda: None)

    @failing.command()
    def fail():
        raise error

    return CliRunner().invoke(failing, "fail")


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ValueError("two\n  lines [bold]"), 1, "error: two lines [bold]"),
        (PermissionError(13, "Permission denied", "run"), 1, "error: run: Permission denied"),
        (MemoryError(), 1, "error: out of memory."),
        (EOFError("cut short"), 1, "error: EOFError: cut short (set POINTATTN_TRACEBACK=1 for the traceback)"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (KeyboardInterrupt("resume it"), 130, "interrupted: resume it"),
        (
            ModuleNotFoundError(name="laspy"),
            1,
            "error: this needs laspy, which comes with the 'data' extra: pip install 'pointattn[data]'",
        ),
    ],
)
def test_an_exception_becomes_one_line(error, status, line):
    done = run_raising(error)
    assert (done.exit_code, done.stderr, done.stdout) == (status, f"{line}\n", "")


def test_the_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("POINTATTN_TRACEBACK", "1")
    assert isinstance(run_raising(KeyError("key")).exception, KeyError)


def test_version_and_help():
    assert CliRunner().invoke(app, "--version").stdout == f"pointattn {__version__}\n"
    assert "Commands" in CliRunner().invoke(app, "").stdout
    done = CliRunner().invoke(app, "profile --help")
    assert done.exit_code == 0
    assert "Packed clouds" in done.stdout


def test_train_asks_for_its_own_extra_whichever_package_is_missing():
    script = """
import sys
sys.modules["laspy"] = sys.modules["pandas"] = sys.modules["h5py"] = None
from typer.testing import CliRunner
from tests.support import run_python
from pointattn.cli import app
print(CliRunner().invoke(app, ["train", "tiles"]).stderr)
"""
    assert "pointattn[train]" in run_python("-c", script)
