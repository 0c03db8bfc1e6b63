"""The reader returns what TensorFlow's own record reader finds in real logs."""

import collections
import csv
import functools
import hashlib
import io
import json
import pickle

import numpy as np

import summarystore as ss
from support import corpus, logs

_OWN_COUNT = ("scalar", "image", "audio", "histogram", "text")


@functools.cache
def records_of(path):
    return logs.Records(path.read_bytes())


def in_file_order(case, summaries):
    def place(summary):
        return summary.source, records_of(corpus.logdir(case) / summary.source).spans(summary)

    return sorted(summaries, key=place)


def same_number(got, want):
    return np.array_equal(float(got), float(want), equal_nan=True)


def assert_holds(array, want):
    def plain(value):
        if want["dtype"] == "string":
            return value.encode()
        if isinstance(value, list):
            return complex(*value)
        return float(value) if isinstance(value, str) else value

    assert list(array.shape) == want["shape"]
    # Python's own numbers compare exactly, and their text makes NaN equal to itself.
    assert repr(array.ravel().tolist()) == repr([plain(value) for value in want["values"]])


@corpus.each_case
def test_every_value_is_found(case):
    reader, expected = ss.Reader(corpus.logdir(case)), corpus.expected(case)
    counts = collections.Counter(dict.fromkeys(expected["counts"], 0))
    for summary in reader.summaries():
        if summary.kind in _OWN_COUNT:
            counts[summary.kind] += summary.count
        elif "event_field" not in summary.attrs:
            counts["other"] += len(summary.attrs.get("parts", [None]))

    assert dict(counts) == expected["counts"]
    assert [loss.reason for loss in reader.verify()] == (
        ["the last record is cut off"] if expected["truncated"] else []
    )


@corpus.each_case
def test_images_and_audio_come_back_byte_for_byte(case):
    reader, expected = ss.Reader(corpus.logdir(case)), corpus.expected(case)
    for kind, key in ("image", "images_sha256"), ("audio", "audio_sha256"):
        summaries = in_file_order(case, reader.summaries(kind=kind))
        files = [summary.encoded(item) for summary in summaries for item in range(summary.count)]
        assert [hashlib.sha256(data).hexdigest() for data in files] == expected[key]


@corpus.each_case
def test_scalars_match(case):
    reader, expected = ss.Reader(corpus.logdir(case)), corpus.expected(case)
    points = collections.defaultdict(list)
    for summary in in_file_order(case, reader.summaries(kind="scalar")):
        points[summary.tag].append(summary)

    assert points.keys() == expected["scalars"].keys()
    for tag, want in expected["scalars"].items():
        assert len(points[tag]) == want["count"]
        for summary, (step, value) in (
            (points[tag][0], want["first"]),
            (points[tag][-1], want["last"]),
        ):
            assert summary.step == step
            assert same_number(summary.read(), value)


@corpus.each_case
def test_tensors_have_the_values_that_were_written(case):
    reader = ss.Reader(corpus.logdir(case))
    for want in corpus.expected(case).get("tensors", []):
        summary = reader.get(want["tag"], want["step"])
        assert_holds(summary.read(), want)
        assert list(summary.shape) == want["shape"]
        assert summary.dtype.name == want["dtype"].replace("string", "bytes")


@corpus.each_case
def test_every_summary_reads_as_it_describes_itself(case):
    reader = ss.Reader(corpus.logdir(case))
    for info in reader.describe():
        for summary in reader.summaries(info.run, info.tag, kind=info.kind)[:3]:
            summary = pickle.loads(pickle.dumps(summary))
            value = summary.read()
            if isinstance(value, str):
                assert summary.kind in ("text", "hparams")
            else:
                assert (value.shape, value.dtype.kind) == (summary.shape, summary.dtype.kind)
            assert summary.complete
            for item in range(summary.count):
                assert summary.extension(item) != ".bin"
                assert isinstance(summary.encoded(item), bytes)


@corpus.each_case_with_large_ones_slow
def test_extract_writes_every_value(tmp_path, case):
    expected = corpus.expected(case)
    report = ss.extract(corpus.logdir(case), tmp_path)
    lines = (tmp_path / "manifest.jsonl").read_text(encoding="utf-8").splitlines()
    files = collections.defaultdict(list)
    for entry in map(json.loads, lines):
        data = (tmp_path / entry["path"]).read_bytes()
        assert hashlib.sha256(data).hexdigest() == entry["sha256"]
        files[entry["kind"]].append((entry, data))

    assert bool(report.losses) == expected["truncated"]
    assert len(lines) + 1 == sum(path.is_file() for path in tmp_path.rglob("*"))
    for kind, key in ("image", "images_sha256"), ("audio", "audio_sha256"):
        assert sorted(entry["sha256"] for entry, _ in files[kind]) == sorted(expected[key])
    for kind in "histogram", "text":
        assert len(files[kind]) == expected["counts"][kind]

    points = collections.defaultdict(list)
    for _, data in files["scalar"]:
        for row in csv.DictReader(io.StringIO(data.decode(), newline="")):
            points[row["tag"]].append((int(row["step"]), float(row["value"])))
    assert points.keys() == expected["scalars"].keys()
    for tag, want in expected["scalars"].items():
        assert len(points[tag]) == want["count"]
        for step, value in want["first"], want["last"]:
            assert any(at == step and same_number(got, value) for at, got in points[tag])

    arrays = {(entry["tag"], entry["step"]): data for entry, data in files["tensor"]}
    for want in expected.get("tensors", []):
        assert_holds(np.load(io.BytesIO(arrays[want["tag"], want["step"]])), want)
