"""Measure a model's compile time, latency and throughput."""

from __future__ import annotations

import itertools
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

import numpy as np

from recir.api.layer import Layer
from recir.cli import bench_text, options, output
from recir.cli.files import Files
from recir.cli.models import ids_for, load_model
from recir.cli.sources import Source, open_source
from recir.cli.targets import Target, is_whole, targets
from recir.documents import Model
from recir.errors import LimitError, SpecError, UsageError
from recir.formats.arrays import FLOAT32
from recir.formats.atomic import all_or_none, atomic_file
from recir.formats.tensors import fill
from recir.progress import progress_bar
from recir.tools.bench import report, timing
from recir.tools.bench.chart import Chart
from recir.tools.bench.measurement import Measurement, Settings, measure
from recir.tools.bench.whole_model import ModelMeasurement, measure_model

_MAX_POINTS = 1000
_WRITERS = {".json": report.as_json, ".csv": report.as_csv}

USAGE = "NODE [options]"
EXAMPLES = """\
# Time a bundled cell, and then another at two sizes.
recir bench gru
recir bench ema --sweep channels=64,1024 -o times.csv
# Show where the time of an ONNX graph goes.
recir bench model.onnx --state h=h_next --profile
"""


def configure(parser: ArgumentParser) -> None:
    options.add_node(parser)
    options.add_data(parser)
    add = parser.add_argument_group("what to measure").add_argument
    add(
        "--sweep",
        action="append",
        type=options.pair(options.comma_separated(options.integer(1))),
        default=[],
        metavar="NAME=N,N,...",
        help="a size to vary; several make a grid",
    )
    add("--grad", action="store_true", help="time the forward plus the backward pass too")
    add("--profile", action="store_true", help="show where a step's time goes")
    add("--no-reference", action="store_true", help="leave out the ratio to the reference backend")
    add(
        "--seconds",
        type=options.seconds,
        default=0.5,
        metavar="S",
        help="how long to measure each figure (default: 0.5)",
    )
    outputs = parser.add_argument_group("outputs")
    formats = outputs.add_mutually_exclusive_group()
    options.add_json(formats)
    formats.add_argument("--csv", action="store_true", help="print CSV")
    outputs.add_argument("-o", "--out", metavar="FILE", help="write a .json or .csv file too")
    outputs.add_argument("--plot", metavar="FILE", help="chart a sweep, as .png, .svg or .pdf")
    outputs.add_argument("--compare", metavar="OLD.json", help="show the change from that run")
    options.add_compiler(parser)


def run(args: Namespace) -> int:
    swept = [name for name, _ in args.sweep]
    _check(args, swept)
    chart = None if args.plot is None else Chart(args.plot)
    earlier = None if args.compare is None else report.read_report(args.compare)
    source = open_source(args.node, args)
    grid, files = _grid(args), Files(args)
    output.check_destinations(args.out, args.plot)
    whole = is_whole(source, grid[0], files, args)
    chosen = [] if whole else [target for sizes in grid for target in targets(source, sizes, args)]
    with_model = whole or _may_add_model(chosen[0], args)
    measurements: list[Measurement] = []
    models: list[ModelMeasurement] = []
    with progress_bar("compiling and measuring", with_model + len(chosen)) as advance:
        if with_model:
            # A document whose recurrences can be timed need not be a model that recir runs.
            with suppress(*() if whole else (SpecError, UsageError, LimitError)):
                models.append(_measure_model(source, files, args))
        for target in chosen:
            advance(with_model + len(measurements))
            measurements.append(_measure(target, args))
    for found in measurements:
        title = bench_text.title(found)
        if found.hazards:
            output.note(
                f"warning: {title}: on the {found.data} the state reaches "
                f"{' and '.join(found.hazards)}, so these times may not be typical"
            )
        if earlier is not None and not report.compare(found, earlier["results"]):
            output.note(f"warning: {args.compare} has no result for {title} to compare with")
    for model in models:
        if earlier is not None and not report.compare_model(model, earlier["models"]):
            output.note(f"warning: {args.compare} has no result for {model.name} to compare with")

    with all_or_none():
        if args.out is not None:
            with atomic_file(args.out) as file:
                file.write(_WRITERS[Path(args.out).suffix.lower()](measurements, models).encode())
        if chart is not None:
            chart.save(measurements, swept)
    if args.json or args.csv:
        print(_WRITERS[".json" if args.json else ".csv"](measurements, models), end="")
    elif swept:
        bench_text.print_sweep(measurements, swept)
    else:
        bench_text.print_each(measurements)
        for model in models:
            print(end="\n" if measurements else "")
            bench_text.print_model(model)
    return 0


def _check(args: Namespace, swept: list[str]) -> None:
    for name in swept:
        if swept.count(name) > 1 or name in dict(args.set):
            raise UsageError(f"{name} is given twice, in --sweep or --set")
    if args.plot is not None and not swept:
        raise UsageError("--plot charts a sweep, such as --sweep heads=8,16,32")
    if args.out is not None and Path(args.out).suffix.lower() not in _WRITERS:
        raise UsageError(f"cannot write {args.out}: its name must end in .json or .csv")
    if args.profile and args.backend != "numba":
        raise UsageError("--profile needs the numba backend")


def _grid(args: Namespace) -> list[dict[str, int]]:
    axes = [[(name, value) for value in dict.fromkeys(values)] for name, values in args.sweep]
    points = list(itertools.islice(itertools.product(*axes), _MAX_POINTS + 1))
    if len(points) > _MAX_POINTS:
        raise LimitError(f"a sweep is limited to {_MAX_POINTS} points")
    return [dict([*args.set, *point]) for point in points]


def _measure(target: Target, args: Namespace) -> Measurement:
    def first_layer() -> Layer:
        """Binds the given weights if there are any, since their types decide the kernel."""
        rec = target.compile()
        if "weights" not in target.missing(rec):
            return target.layer(rec, args)
        return Layer(rec, {fill(w.tensor, 0): np.zeros(w.shape, FLOAT32) for w in rec.weights}, 0)

    compiled = timing.compile_time(first_layer, args.backend)
    rec = target.compile()
    workload = target.workload(rec, args)
    if not workload.inputs[0].size:
        raise UsageError("a benchmark needs at least one token")
    data = target.data_origin(rec)
    return measure(
        workload,
        _settings(args),
        name=target.name,
        sizes=target.sizes,
        data=data,
        compiled=compiled,
    )


def _may_add_model(first: Target, args: Namespace) -> bool:
    """Whether to time a document as a whole too. CSV has no columns for both kinds of result."""
    about_parts = args.slot is not None or args.application or args.inputs or args.schedule
    as_csv = args.csv or (args.out or "").lower().endswith(".csv")
    has_weights = first.document is not None and first.document.has_weights
    return has_weights and not (about_parts or args.grad or as_csv)


def _measure_model(source: Source, files: Files, args: Namespace) -> ModelMeasurement:
    if args.grad:
        raise UsageError("--grad times a recurrence, and this is a whole model")

    def prompt_for(model: Model) -> np.ndarray:
        ids = ids_for(model, files, args)
        if not ids.size:
            raise UsageError("a benchmark needs at least one token")
        return ids

    return measure_model(
        lambda: load_model(source, files, args, shown=False),
        prompt_for,
        _settings(args),
        name=source.name,
        backend=args.backend,
        data="given ids" if files.has_inputs else "random ids",
    )


def _settings(args: Namespace) -> Settings:
    return Settings(
        seconds=args.seconds,
        threads=args.threads,
        reference=not args.no_reference,
        grad=args.grad,
        profile=args.profile,
    )
