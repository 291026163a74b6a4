"""Runs a case, here or in a process whose crash is a finding."""

import gc
import multiprocessing
import signal
import traceback
import warnings

import recir

from . import checks, features, gradients, sequences
from .trial import trial_of

CHECKS = {
    check.__name__: check
    for check in (
        *(checks.run, checks.advance, checks.batch, checks.states, checks.trace, checks.buffers),
        *(sequences.sequences, gradients.vjp, checks.c, checks.chain),
    )
}
_PATIENCE = 300  # seconds


def check(case):
    with warnings.catch_warnings(action="ignore", category=recir.RecirWarning):
        warnings.filterwarnings("error", ".*failed recir's own check")
        for name in case.checks:
            with trial_of(case) as trial:
                CHECKS[name](trial)


def fault_of(case, reached=None):
    """What goes wrong, with its kind before the first colon; None if nothing does.

    The counter `reached` gains the case's features.
    """
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(case, writer))
    child.start()
    child.join(_PATIENCE)
    if child.exitcode is None:
        child.kill()
        child.join()
        return f"no end: stopped after {_PATIENCE} s"
    if child.exitcode < 0:
        return f"crash: {signal.Signals(-child.exitcode).name}"
    fault, found = reader.recv() if reader.poll() else (f"crash: exit code {child.exitcode}", ())
    if reached is not None:
        reached.update(found)
    return fault


def _report(case, writer):
    gc.disable()  # the process is short-lived
    with features.recorded() as found:
        writer.send((_fault_here(case), found))


def _fault_here(case):
    try:
        check(case)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raised = f"{type(error).__name__} in {frame.name}: {frame.filename}, line {frame.lineno}: "
        ours = isinstance(error, AssertionError) and "fuzz" in frame.filename
        return f"{'' if ours else raised}{error}"[:500]
    return None
