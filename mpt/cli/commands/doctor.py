"""`mpt doctor`."""

from collections.abc import Mapping

import typer


def doctor() -> None:
    """Show versions, devices and libraries, and check each kernel against its reference implementation."""
    from mpt.runtime import machine
    from mpt_kernels.checks import check_kernels

    device, dtypes = machine.prepare_triton()
    _section("Versions", machine.versions())
    _section("Devices", machine.devices())
    _section("Libraries that only some features load", machine.optional_libraries())
    if device.type == "cuda":
        use = {"in use": "Triton", "checked": f"on {device}"}
    else:
        how = "on the CPU through Triton's interpreter, not on a GPU" if dtypes else "no: Triton is not installed"
        use = {"in use": "the reference implementations in torch, since there is no GPU", "checked": how}
    _section("Kernels", use)
    failures = 0
    for dtype in dtypes:
        print(f"Relative error against the reference implementations, {dtype}")
        for outcome in check_kernels(device, dtype):
            gradients = "" if outcome.gradient_error is None else f", gradients {outcome.gradient_error:.1e}"
            detail = outcome.exception or f"values {outcome.value_error:.1e}{gradients}"
            print(f"  {outcome.op:<20}{'ok' if outcome.passed else 'FAILED':<8}{detail}", flush=True)
            if not outcome.passed:
                failures += 1
    print(f"Failed checks: {failures}. kernels=torch avoids the Triton kernels." if failures else "No check failed.")
    raise typer.Exit(1 if failures else 0)


def _section(title: str, rows: Mapping[str, str]) -> None:
    print(title, *(f"  {name:<20}{text}" for name, text in rows.items()), sep="\n", flush=True)


def add_to(app: typer.Typer) -> None:
    app.command()(doctor)
