"""No pickle holds credentials, and the processes that work for this one get them all the same."""

import concurrent.futures
import multiprocessing
import pickle

import numpy as np
import pytest

import summarystore as ss
from support import scripts, servers

SECRET = "s3cr3t-0123456789"


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("memory://{}", {"secret": SECRET}),
        ("memory://{}", {"client_kwargs": {"headers": {"X-Custom": SECRET}}}),
        ("memory://{}", {"endpoint_url": f"http://me:{SECRET}@127.0.0.1"}),
        ("memory://{}", {"token": {"private_key": SECRET}, "auth": ("me", SECRET)}),
        (f"memory://me:{SECRET}@{{}}", None),
    ],
)
def test_no_pickle_or_repr_holds_a_secret_and_each_works_in_this_process(tmp_path, url, options):
    url = url.format(tmp_path.name)
    with ss.Writer(url, storage_options=options) as writer:
        writer.write(0, {"x": ss.Tensor(np.arange(3))})
    reader = ss.Reader(url, storage_options=options)
    summary = reader.get("x", 0)

    for thing in (writer, summary, list(reader.summaries()), reader.items("x")):
        assert SECRET.encode() not in pickle.dumps(thing)
    assert SECRET not in f"{writer!r} {reader!r} {summary!r}"
    assert pickle.loads(pickle.dumps(summary)).read().tolist() == [0, 1, 2]


@pytest.fixture
def options(minio, monkeypatch):
    """All that leads to a log with one array. The environment leads elsewhere, with a wrong key."""
    options = minio.options
    with ss.Writer(minio.url, storage_options=options) as writer:
        writer.write(0, {"x": np.arange(100_000)})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    return options


@pytest.mark.slow
def test_a_pickle_elsewhere_keeps_its_endpoint_and_says_what_it_lacks(minio, options, tmp_path):
    summary = ss.Reader(minio.url, storage_options=options).get("x", 0)
    (tmp_path / "pickle").write_bytes(pickle.dumps(summary))
    script = """
    import pickle
    try:
        pickle.load(open(logdir + "/pickle", "rb")).read()
    except ss.SummaryStoreError as error:
        say(error)
    os.environ["AWS_SECRET_ACCESS_KEY"] = sys.argv[2]
    say(pickle.load(open(logdir + "/pickle", "rb")).read()[-1])
    """
    refusal, last = scripts.run(script, tmp_path, servers.SECRET)[0].splitlines()
    assert "holds no credentials (left out: key, secret)" in refusal
    assert last == "99999"


@pytest.mark.slow
def test_a_worker_of_multiprocessing_gets_the_credentials(minio, options):
    summary = ss.Reader(minio.url, storage_options=options).get("x", 0)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        assert pool.submit(summary.read).result()[-1] == 99_999


class FreshProcesses(concurrent.futures.Executor):
    """Sends each task by a plain pickle to a process that knows nothing, as a cluster does."""

    def __init__(self, folder):
        self._file = folder / "task"

    def submit(self, *task):
        self._file.write_bytes(pickle.dumps(task))
        script = """
        import pickle
        function, *arguments = pickle.load(open(logdir, "rb"))
        result = function(*arguments)
        with open(logdir, "wb") as file:
            pickle.dump(result, file)
        """
        scripts.run(script, self._file)
        future = concurrent.futures.Future()
        future.set_result(pickle.loads(self._file.read_bytes()))
        return future


@pytest.mark.slow
def test_the_workers_of_an_extraction_get_the_credentials(minio, options, tmp_path):
    executor = FreshProcesses(tmp_path)
    ss.extract(minio.url, tmp_path / "out", storage_options=options, executor=executor)
    assert np.load(tmp_path / "out/x/00000000.npy")[-1] == 99_999
