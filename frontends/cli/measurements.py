"""The commands that take a table of measurements: replay and calibrate."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ascendsim.api.progress import shown
from ascendsim.api.workers import processes
from ascendsim.cli.calls import DeviceNames, SystemName, split_devices
from ascendsim.cli.output import Json, Output, ReportFile
from ascendsim.cli.workers import Jobs
from ascendsim.configs.errors import InputError
from ascendsim.configs.files import replacing
from ascendsim.configs.loader import DEFAULT_DEVICE, load_device, named_devices, published_device
from ascendsim.configs.model import Device
from ascendsim.configs.system_loader import load_system
from ascendsim.reports.views.text import remark

File = Annotated[Path, Argument(help="Our CSV format, op_summary*.csv or kernel_details.csv.")]


def replay(
    file: File,
    device: DeviceNames = None,
    system: SystemName = None,
    assume: Annotated[
        list[str] | None,
        Option(
            "--assume",
            metavar="NAME=VALUE",
            help="An attribute that the profile lacks, such as causal=false, dies=8 or "
            "GroupedMatmul.group_sizes=96,32. It may be repeated.",
        ),
    ] = None,
    jobs: Jobs = 1,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Predict each kernel of a profile. With several devices, say what it would take on each."""
    from ascendsim.reports.results.replay import Replay
    from ascendsim.simulator.measured import attributes, reading, replay

    output, names = Output(as_json, report), split_devices(device)
    output.check([file, *(names or ()), system or ""])
    links = None if system is None else load_system(system)
    devices, default = named_devices(names) if names else {}, load_device(DEFAULT_DEVICE)
    given = [attributes.parse_given(text) for text in assume or ()]
    with processes(jobs) as executor, shown("replaying") as progress:
        rows = reading.read_measurements(file, given)
        replayed = replay.replay(file.name, rows, devices, default, executor, progress, links)
    output.send(Replay(replayed))


def calibrate(
    file: File,
    more: Annotated[
        list[Path] | None, Argument(metavar="[FILES]...", help="Further tables, fitted with it.")
    ] = None,
    device: Annotated[
        str | None,
        Option("--device", "-d", help="The chip to fit, if the file names none or several."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "--output",
            "--save",
            "-o",
            metavar="FILE.toml",
            help="Write the fitted device.",
        ),
    ] = None,
    by_source: Annotated[
        bool, Option("--by-source", help="Also leave out each source in turn.")
    ] = False,
    shipped: Annotated[
        bool,
        Option(
            "--shipped", help="Start from the published figures; write the package's own table."
        ),
    ] = False,
    jobs: Jobs = 1,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Fit a device to your own measurements, with the error before and after."""
    from ascendsim.reports.results.calibration import Calibration
    from ascendsim.reports.views.device_files import device_toml, shipped_toml
    from ascendsim.simulator.measured import calibration, reading

    output, load = Output(as_json, report), cache(published_device if shipped else load_device)
    files, measurements = list(dict.fromkeys([file, *(more or ())])), []
    output.check([*files, device or ""], out)
    for path in files:
        measurements += reading.read_measurements(path)
        if device is None and not all(row.device for row in measurements):
            raise InputError(
                f"{path} does not say which chip it was measured on. Name it with --device."
            )
    names = " ".join(path.name for path in files)
    rows = [(row, load(row.device or str(device))) for row in measurements]
    if (
        device is not None
    ):  # A file of one chip is taken to be of this one; else its rows are picked.
        several = len({chip.name for _, chip in rows}) > 1
        rows = [
            (row, load(device))
            for row, chip in rows
            if not several or chip.name == load(device).name
        ]
    devices: dict[str, Device] = {chip.name: chip for _, chip in rows}
    if out is not None and len(devices) > 1 and not shipped:
        raise InputError(
            f"{names} holds several chips: {', '.join(devices)}. Choose one with --device."
        )
    with processes(jobs) as executor, shown("fitting") as progress:
        calibrated = calibration.calibrate(names, rows, by_source or shipped, executor, progress)
    if out is not None:
        (chip, *_), given = devices.values(), device or measurements[0].device
        extends = os.path.relpath(given, out.parent) if os.path.isfile(given) else chip.name
        text = (
            shipped_toml(calibrated, devices)
            if shipped
            else device_toml(calibrated, chip, extends, out.stem)
        )
        output.check_again(out)
        with replacing(out) as written:
            written.write(text.encode())
    output.send(Calibration(calibrated))
    remark("--out FILE.toml would save the fitted device." if out is None else f"Wrote {out}.")
