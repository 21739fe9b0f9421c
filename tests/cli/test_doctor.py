from typer.testing import CliRunner

from pointattn import functional as F
from pointattn.cli import app
from tests.support import DEVICE


def rows_of(output):
    return {line.split()[0]: line.split() for line in output.splitlines() if " float32 " in line}


def test_doctor_names_each_operators_backend_and_the_reason():
    done = CliRunner().invoke(app, "doctor")
    assert done.exit_code == 0, done.output
    rows = rows_of(done.stdout)
    assert {"point", "wca", "channel", "pool-hard", "offset", "fps", "knn"} <= set(rows)
    assert {row[-1] for row in rows.values()} == {"ok"}
    assert rows["point-bias"][2] == ("triton" if DEVICE.type == "cuda" else "torch")
    assert f"Why {rows['point-bias'][2]}: " in done.stdout


def test_doctor_finds_a_slightly_wrong_operator_and_a_broken_one(monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no compiler")

    right = F.offset_attention
    monkeypatch.setattr(F, "offset_attention", lambda *tensors, **options: right(*tensors, **options) * 1.0001)
    monkeypatch.setattr(F, "channel_attention", broken)
    done = CliRunner().invoke(app, "doctor")
    assert (done.exit_code, done.stderr) == (1, "error: the parity check failed for channel, offset\n")
    assert rows_of(done.stdout)["channel"][-2:] == ["no", "compiler"]
