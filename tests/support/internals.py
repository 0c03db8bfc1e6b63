"""The only test module that knows private names of summarystore, each with the reason why.

Names are looked up when a test asks for them, so one that has moved fails only its own tests.
"""

import pkgutil

LIMITS = {
    # Reaching these takes gigabytes.
    "bytes of a tf.Example": "summarystore._extract.formats.MAX_EXAMPLE_BYTES",
    "values in a histogram's counter": "summarystore._kinds.histogram._MAX_COUNT",
    # A full queue during an outage takes five segments, and so 160 MiB for each test.
    "bytes of a segment": "summarystore._storage.sinks.SegmentSink.max_file_bytes",
    # A window holds 131,072 rows, and the tests need dozens of windows.
    "rows of statistics in a window": "summarystore._read.blocks._WINDOW_ROWS",
    # Several series over several pages take thousands of uploads to each server.
    "names in a series": "summarystore._storage.location._LEAST_SERIES",
    "spare names in a listing": "summarystore._storage.location._SPARE_NAMES",
    "names on a page": "summarystore._storage.remote._PAGE_FILES",
    # Each of these is a wait of 10 s or more, which no setting shortens.
    "seconds for a bucket to answer": "summarystore._storage.remote._ANSWER_SECS",
    "seconds for a scheduler to answer": "summarystore._cli.extract._CONNECT_SECS",
}

# The pool stands in for ThreadPoolExecutor. A user cannot bring about at will the states in which
# the two differ, such as a thread that cannot start or one that never ends.
POOL = "summarystore._threads:Pool"


def pool(size):
    return pkgutil.resolve_name(POOL)(size, "test")


def set_limit(monkeypatch, name, value):
    """Sets one of `LIMITS` until the test ends."""
    monkeypatch.setattr(LIMITS[name], value)


def shorten_pauses(monkeypatch, share):
    """Retries come after this share of their usual pause, which grows to 4 s."""
    monkeypatch.setattr("summarystore._storage.outage._jitter.uniform", lambda low, high: share)


def pretend_mounts(monkeypatch, folder, rows):
    """Has the system's mount table read as `rows`. A real mount needs FUSE and privileges."""
    (folder / "mounts").write_text(f"{rows} rw 0 0\n")
    monkeypatch.setattr("summarystore._storage.disk.MOUNT_TABLE", str(folder / "mounts"))


def shown(url):
    """`url` as `str` and `repr` show it. A `Reader` would first try to reach its host."""
    location = pkgutil.resolve_name("summarystore._storage:Location")(url)
    return str(location), repr(location)
