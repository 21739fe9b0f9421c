"""`pointattn doctor`."""

from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from pointattn.cli.console import console


def doctor(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:INDEX. By default a GPU if there is one.")
    ] = None,
) -> None:
    """Say which backend each operator uses here and why, and check its results against float64."""
    from pointattn.backend import choose_device
    from pointattn.profiling import machine
    from pointattn.profiling.doctor import examine

    place, screen = choose_device(device), console()
    for name, value in machine.describe(place).items():
        screen.print(Text(f"{name:10} {value}"))
    checks = []
    with screen.status("Checking the operators; new kernels are compiled first") as status:
        for check in examine(place):
            checks.append(check)
            status.update(f"Checked {check.operator} in {check.dtype}; new kernels are compiled first")

    columns = "operator", "dtype", "variant", "backend", "error", "allowed", "parity"
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for check in checks:
        errors = ("", "") if check.failure else (f"{check.error:.1e}", f"{check.allowed:.1e}")
        outcome = Text("ok", "green") if check.passed else Text(f"FAILED {check.failure[:200]}", "bold red")
        table.add_row(check.operator, check.dtype, check.variant, check.backend, *errors, outcome)
    screen.print(table)
    for backend, reason in dict.fromkeys((check.backend, check.reason) for check in checks):
        screen.print(Text(f"Why {backend}: {reason}."), soft_wrap=True)
    if any(check.backend == "numba" for check in checks):
        from pointattn.kernels.cpu import target, threads

        screen.print(Text(f"The CPU kernels use {target.INSTRUCTION_SET}, on {threads.describe()}."))
    if failed := dict.fromkeys(check.operator for check in checks if not check.passed):
        raise RuntimeError(f"the parity check failed for {', '.join(failed)}")
