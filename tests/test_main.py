"""The command line as a process: Ctrl-C at the moments when Python handles it worst."""

import signal
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PRELUDE = """
import atexit, signal, sys, time
from pointattn.__main__ import main

signal.signal(signal.SIGINT, signal.default_int_handler)

def press():
    signal.raise_signal(signal.SIGINT)

def press_while_importing(wanted):
    def hook(event, arguments):
        if event == "import" and arguments[0] == wanted:
            press()
    sys.addaudithook(hook)

def run(command):
    from pointattn.cli import Command, app
    app.command("run", cls=Command)(command)
    sys.argv[1:] = ["run"]
    main()
"""


def outcome(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("module", ["typer", "torch._C"])
def test_ctrl_c_while_it_starts(module):
    assert outcome(f"press_while_importing({module!r}); main()", "doctor") == (130, "", "interrupted\n")


def test_ctrl_c_in_an_import_during_the_work_spares_the_clean_up(tmp_path):
    (tmp_path / "late.py").write_text("import signal; signal.raise_signal(signal.SIGINT); print('imported')")
    script = f"""
def command():
    sys.path.append({str(tmp_path)!r})
    try:
        import late
        time.sleep(200)
    finally:
        press()
        print("cleaned")
run(command)
"""
    assert outcome(script) == (128 + signal.SIGINT, "cleaned\n", "interrupted\n")


def test_ctrl_c_after_the_work_changes_nothing():
    assert outcome("atexit.register(press); run(lambda: print('done'))") == (0, "done\n", "")


def test_help_does_not_load_pytorch():
    status, out, _ = outcome("atexit.register(lambda: print('torch' in sys.modules)); main()", "profile", "--help")
    assert (status, out.split()[-1]) == (0, "False")


def test_sigterm_during_a_write_leaves_nothing(tmp_path):
    script = f"""
from pointattn.output.files import atomic_path

def command():
    with atomic_path({str(tmp_path / "a.laz")!r}) as partial:
        partial.write_text("half")
        signal.raise_signal(signal.SIGTERM)
run(command)
"""
    assert outcome(script) == (128 + signal.SIGTERM, "", "interrupted\n")
    assert not list(tmp_path.iterdir())
