"""Starts threads of the operating system, even where `threading` has been made cooperative."""

from __future__ import annotations

import _thread
import importlib.util
import threading
from collections.abc import Callable
from functools import cache
from importlib.machinery import BuiltinImporter
from types import BuiltinFunctionType, ModuleType


def start_thread(target: Callable[[], None]) -> None:
    """Starts a daemon thread, or raises RuntimeError if the system starts no more.

    gevent and eventlet replace threads by greenlets, which never get their turn while a kernel
    runs, and never give it up once they wait in machine code.
    """
    if isinstance(_thread.start_new_thread, BuiltinFunctionType):
        threading.Thread(target=target, name="recir", daemon=True).start()
    else:
        _unpatched_module().start_new_thread(target, ())


@cache
def _unpatched_module() -> ModuleType:
    spec = BuiltinImporter.find_spec("_thread")
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    BuiltinImporter.exec_module(module)
    return module
