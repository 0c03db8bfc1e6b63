"""The pool that all background work runs on."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from support import internals


def test_one_thread_keeps_the_order_and_failures_reach_their_futures():
    seen = []
    with internals.pool(1) as pool:
        failed = pool.submit(int, "x", base=10)
        for number in range(200):
            pool.submit(seen.append, number)
    assert seen == list(range(200))
    assert isinstance(failed.exception(), ValueError)


def test_work_runs_side_by_side_on_no_more_threads_than_asked_for():
    together = threading.Barrier(3, timeout=60)

    def meet(_):
        together.wait()
        return threading.current_thread()

    with internals.pool(3) as pool:
        threads = set(pool.map(meet, range(12)))
    assert len(threads) == 3
    assert not any(thread.is_alive() for thread in threads)


def test_an_idle_pool_does_not_hold_its_last_work():
    array, freed = np.zeros(3), threading.Event()
    weakref.finalize(array, freed.set)
    with internals.pool(1) as pool:
        pool.submit(np.asarray, array)
        del array
        assert freed.wait(60)


def test_work_runs_in_the_caller_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert internals.pool(2).submit(threading.get_ident).result(0) == threading.get_ident()


def test_shutting_down_can_cancel_what_has_not_begun():
    pool, begun, release = internals.pool(1), threading.Event(), threading.Event()
    running = pool.submit(lambda: (begun.set(), release.wait(60))[1])
    waiting = pool.submit(int)
    begun.wait(60)
    pool.shutdown(wait=False, cancel_futures=True)
    release.set()
    assert running.result(60) and waiting.cancelled()
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_a_pool_works_after_a_fork_and_at_exit_and_never_holds_the_process():
    script = """
import atexit, os, pkgutil, sys, threading
pool = pkgutil.resolve_name(sys.argv[1])(2, "test")
pool.submit(threading.Event().wait)
pool.submit(int).result()
if not os.fork():
    os.write(1, pool.submit(bytes, b"child ").result(30))
    os._exit(0)
os.wait()
atexit.register(lambda: print(pool.submit(str, "exit").result(30)))
"""
    command = [sys.executable, "-c", script, internals.POOL]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert done.stdout.split() == [b"child", b"exit"]
