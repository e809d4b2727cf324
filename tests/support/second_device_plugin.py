"""A pytest plugin that runs the tests marked `second_device` in a process of their own.

A device cannot be taken out of torch again, and changes what DataLoader, Trainer and autograd do. So
pytest forks once it has collected, when all is imported and nothing has run. That process forks one
worker, which installs the device and runs every such test, and another only if that one crashes.
"""

import contextlib
import multiprocessing
import os
import traceback
import warnings

import pytest
from _pytest.runner import runtestprotocol
from _pytest.warnings import catch_warnings_for_item

MARKER = "second_device"
_PIPE = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", f"{MARKER}: runs with the strict second device for torch")


def pytest_itemcollected(item):
    if item.get_closest_marker(MARKER):
        item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # Before xdist says that this process is ready.
def pytest_collection_finish(session):
    config, items = session.config, {it.nodeid: it for it in session.items if _is_marked(it)}
    if not items or config.option.collectonly:
        return
    config._tmp_path_factory.getbasetemp()  # Whoever asks first empties it.
    ours, theirs = multiprocessing.Pipe()
    if (child := _fork()) == 0:
        ours.close()
        _supervise(config, items, theirs)
    theirs.close()
    config.stash[_PIPE] = ours

    @config.add_cleanup
    def stop():
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C has ended it already.
            ours.send(None)
        os.waitpid(child, 0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not _is_marked(item):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    item.session._setupstate.teardown_exact(nextitem)  # What the test before has left for this one.
    pipe = item.config.stash[_PIPE]
    pipe.send((item.nodeid, nextitem and nextitem.nodeid))
    if isinstance(answer := pipe.recv(), str):
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", answer, "call")]
    else:
        load = item.config.hook.pytest_report_from_serializable
        reports = [load(config=item.config, data=it) for it in answer]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _is_marked(item):
    return item.get_closest_marker(MARKER) is not None


def _fork():
    with warnings.catch_warnings(action="ignore"):  # JAX warns of its threads; no child uses it.
        return os.fork()


def _supervise(config, items, pipe):
    """Start a worker for the first test, and for the next test after each crash."""
    try:
        while request := pipe.recv():
            if (worker := _fork()) == 0:
                _work(config, items, pipe, request)
            if (status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])) == 0:
                break
            pipe.send(f"the second device's process ended with status {status}")
    finally:
        os._exit(0)


def _work(config, items, pipe, request):
    try:
        import second_device

        while request:
            item, nextitem = map(items.get, request)
            try:
                second_device.start_test()
            except Exception:
                pipe.send(traceback.format_exc())
            else:
                with catch_warnings_for_item(config, item.ihook, "runtest", item, record=False):
                    reports = runtestprotocol(item, log=False, nextitem=nextitem)
                dump = config.hook.pytest_report_to_serializable
                pipe.send([dump(config=config, report=it) for it in reports])
            request = pipe.recv()
        os._exit(0)
    finally:
        os._exit(1)
