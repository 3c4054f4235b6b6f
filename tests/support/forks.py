"""Forks at the worst moments. Importing this module makes none of pullback's lazy imports."""

import multiprocessing
import sys
import threading
import time

import pullback as pb
from pullback.compiler import store

store.is_open = False  # A stored program would need few of them.


def fork_during_an_import(module, first_use):
    """Forks while another thread, in `first_use`, is held up in its import of `module`."""
    arrived = threading.Event()

    def hold_up(event, arguments):
        is_inside = event == "exec" and module in sys.modules
        if is_inside and not arrived.is_set():
            arrived.set()
            time.sleep(0.3)

    assert module not in sys.modules
    sys.addaudithook(hold_up)
    threading.Thread(target=exec, args=(first_use, {"pb": pb})).start()
    assert arrived.wait(60)
    _run_in_a_fork(exec, first_use, {"pb": pb})


def fork_inside_a_cached_property():
    program, arrived, done = pb.trace(pb.sin, pb.ones(2)), threading.Event(), threading.Event()

    def hold_up(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_steps":
            arrived.set()
            done.wait(60)

    threading.setprofile(hold_up)
    threading.Thread(target=program, args=(pb.ones(2),)).start()
    assert arrived.wait(60)
    try:
        _run_in_a_fork(program, pb.ones(2))
    finally:
        done.set()


def _run_in_a_fork(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
