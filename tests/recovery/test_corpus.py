"""The reader returns what TensorFlow's own record reader finds in real logs."""

import collections
import hashlib
import pickle

import numpy as np

import summarystore as ss
from support import corpus

_OWN_COUNT = ("scalar", "image", "audio", "histogram", "text")


def in_file_order(summaries):
    # No public attribute gives a value's place in its file.
    return sorted(summaries, key=lambda summary: (summary.source, summary._place))


def same_number(got, want):
    return np.array_equal(float(got), float(want), equal_nan=True)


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
        summaries = in_file_order(reader.summaries(kind=kind))
        files = [summary.encoded(item) for summary in summaries for item in range(summary.count)]
        assert [hashlib.sha256(data).hexdigest() for data in files] == expected[key]


@corpus.each_case
def test_scalars_match(case):
    reader, expected = ss.Reader(corpus.logdir(case)), corpus.expected(case)
    points = collections.defaultdict(list)
    for summary in in_file_order(reader.summaries(kind="scalar")):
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
        array = summary.read()
        assert list(array.shape) == list(summary.shape) == want["shape"]
        if want["dtype"] == "string":
            assert [cell.decode() for cell in array.flat] == want["values"]
            continue
        assert array.dtype.name == summary.dtype.name == want["dtype"]
        values = [
            complex(*value)
            if isinstance(value, list)
            else float(value)
            if isinstance(value, str)
            else value
            for value in want["values"]
        ]
        assert array.tobytes() == np.array(values, array.dtype).tobytes() or np.array_equal(
            array.ravel(), values, equal_nan=True
        )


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
