"""Every type of record, filled at random, survives a scan, a copy and the copy's index.

A `Writer` makes only some of what the format can say, so most of these use the second writer.
"""

import json

import numpy as np
import pytest

import summarystore as ss
from support import damage, logs, second_reader, second_writer
from support.arrays import DTYPES, assert_same_bits, random_bits
from support.command import run
from support.indexes import assert_index_matches_headers
from support.second_writer import JOB, Record

REAL = [d for d in map(np.dtype, DTYPES) if "complex" not in d.name and d.itemsize <= 8]
TAGS = ["a", "bb", "loss", 'é\n"', "t" * 200]
NAMES = ["a", 'é\n"', "not UTF-8 \udce9"]
# On both sides of each length of a varint.
EXTREMES = [0, 127, 128, 16_383, 16_384, 2_097_151, 2_097_152, -1, 1 << 40, -(1 << 63), 2**63 - 1]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_call(rng, count, now):
    def numbers():
        return [pick(rng, EXTREMES) for _ in range(rng.integers(3))]

    return {
        "job": JOB,
        "id": rng.bytes(8).hex(),
        "count": count,
        "clock": pick(rng, [now, 5.0]),
        "order": numbers(),
        "at": numbers(),
        "host": pick(rng, [0, 3]),
        "ignores_inf": pick(rng, [False, True]),
    }


def random_scalars(rng):
    """A call that is made again and again, as a scan in bulk needs, with its numbers changing."""
    tags = tuple(rng.permutation(TAGS)[: rng.integers(1, 4)].tolist())
    types, step, now = [pick(rng, REAL) for _ in tags], pick(rng, EXTREMES), rng.uniform(0, 2e9)
    call = random_call(rng, len(tags), now)
    for _ in range(pick(rng, [1, 40])):
        values = [(dtype.name, random_bits(rng, dtype, ()).tobytes()) for dtype in types]
        fresh = random_call(rng, len(tags), now)
        order = fresh["order"][:1] + call["order"][1:] if fresh["order"] else call["order"]
        again = call | {
            "id": fresh["id"],
            "clock": fresh["clock"],
            "order": call["order"] and order,
        }
        header = {"type": "scalars", "call": again, "values": values}
        yield Record(
            pick(rng, [step, step ^ 1, step ^ 64, pick(rng, EXTREMES)]), now, header, tags=tags
        )


def random_batch(rng):
    """The chunks of a batch with a field. The batch is in two parts, or cropped item by item."""
    step, now, tag = pick(rng, EXTREMES), rng.uniform(0, 2e9), pick(rng, TAGS)
    call, is_cropped = random_call(rng, 1, now), rng.random() < 0.3
    data = random_bits(rng, pick(rng, DTYPES), (3, *rng.integers(0, 4, 2)))
    size = [5, 5] if is_cropped else [*data.shape[1:]]
    about = {"shape": [3, *size], "batch": True, "attrs": {"k": [1, pick(rng, NAMES)]}}
    if rng.random() < 0.5:
        about["source"] = {"shape": [7, 1], "dtype": "int8"}

    def chunk(array, **more):
        return second_writer.chunk(call, tag, array, step=step, **more)._replace(wall_time=now)

    for start, end in [(0, 1), (1, 2), (2, 3)] if is_cropped else [(0, 2), (2, 3)]:
        part = data[start:end]
        box = {"size": [len(part), *size], "codec": "raw"}
        if is_cropped:
            box["extent"] = [*part.shape]
        if part.size:
            box["stats"] = {"min": -1.5, "max": 2.0, "mean": rng.random(), "rms": 1.5, "zeros": 0}
            box["stats"] |= pick(rng, [{}, {"nan": 1, "inf": 0, "first": [0, 0, 0]}])
        more = {"members": ["fields/x"], "start": [start, 0, 0], "names": NAMES[start:end]}
        yield chunk(part, about=about, box=box, **more)

    field = {"member": "fields/x", "about": {"batch": True}}
    if rng.random() < 0.5:
        texts = json.dumps([pick(rng, [*TAGS, "", "\ud800"]) for _ in data]).encode()
        box = {"size": [3], "codec": "strings"}
        yield chunk(np.zeros(3), dtype="strings", box=box, **field)._replace(data=texts)
    else:
        yield chunk(random_bits(rng, pick(rng, DTYPES), (3,)), **field)


def random_records(rng):
    for _ in range(30):
        yield from random_scalars(rng)
        yield from random_batch(rng)
    yield Record(0, 4.0, {"type": "note", "job": JOB, "note": {"event": "restart", "step": 7}})


def contents(folder):
    """What each record of a summary or a restart says, whichever writer numbered it."""
    found = []
    for event, header in second_reader.all_records(folder):
        if header["type"] in ("scalars", "chunk") or header.get("note", {}).get("step") == 7:
            said = {key: header[key] for key in header.keys() - {"v", "writer", "seq"}}
            values = [(value.tag, value.tensor.tensor_content) for value in event.summary.value]
            parts = [event.step, event.wall_time, said, values]
            found.append(json.dumps(parts, sort_keys=True, default=bytes.hex))
    return sorted(found)


def everything(path):
    """All that a reader says of each summary."""
    reader, found = ss.Reader(path), []
    for s in reader.summaries():
        data = [np.asarray(s.read(item if s.batch else ...)).tobytes() for item in range(s.count)]
        field = s.arrays["fields/x"] if s.arrays else np.zeros(0)
        call = s.job, s.call, s.step, s.wall_time, s.order, s.at, s.ignores_inf
        array = s.kind, s.dtype, s.shape, s.source_shape, s.names, s.attrs, s.stats
        field = field.tolist() if field.dtype.kind in "OU" else field.tobytes()
        found.append(repr((s.tag, call, array, data, field)))
    assert reader.losses == []
    return sorted(found)


@pytest.fixture(scope="module", params=range(3))
def files(request, tmp_path_factory):
    """A file of random records without an index, and the copy that `repair` makes of it."""
    given, copy = tmp_path_factory.mktemp("given"), tmp_path_factory.mktemp("made") / "copy"
    path = second_writer.write(given, random_records(np.random.default_rng(request.param)))
    result = run("repair", given, copy)
    assert result.status == 0, result
    (copied,) = copy.iterdir()
    return path, copied


def test_a_copy_has_the_records_as_they_were_given(files):
    given, copy = files
    assert contents(copy.parent) == contents(given.parent)


def test_the_index_and_a_scan_say_what_the_headers_say(files, tmp_path):
    given, copy = files
    with np.errstate(all="ignore"):
        assert_index_matches_headers(copy)
        data = copy.read_bytes()
        unclosed = logs.saved(tmp_path, data[: damage.spans(data)[-1][0]])
        assert everything(copy) == everything(unclosed) == everything(given)

    found = [(s.tag, s.step, [*s.order], [*s.at]) for s in ss.Reader(copy).summaries()]
    expected = second_reader.read(given.parent)
    assert sorted(found) == sorted((s.tag, s.step, s.call["order"], s.call["at"]) for s in expected)


@pytest.mark.parametrize("count", [1, 2, 999, 10_000])
@pytest.mark.parametrize("highest", [1, 1 << 63], ids=["zeros", "noise"])
def test_an_index_of_any_length_and_any_numbers_is_read_as_it_was_written(tmp_path, count, highest):
    steps, values = np.random.default_rng(count).integers(-highest + 1, highest, (2, count))
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"too large to be checked on opening": np.zeros(9 << 20, np.uint8)})
        for step, value in zip(steps, values, strict=True):
            writer.write(step, {"x": value})

    found, order = ss.Reader(tmp_path).scalars("x"), np.argsort(steps, kind="stable")
    assert_same_bits(found["step"], steps[order])
    assert_same_bits(found["value"], values[order])


@pytest.mark.parametrize("error", [-1, 1])
def test_a_block_whose_lengths_are_wrong_is_damage(tmp_path, error):
    call = {"step": 0, "wall_time": 1.0, "clock": 1.0, "id": 1, "order": 1}
    cell = {"call": 0, "array": 0, "values": [1, 1, 1, 1, 0, 0, 0]}
    block = second_writer.block([call], [cell], [["x", "float32", [2], [], 0, False]])
    assert ss.Reader(second_writer.write(tmp_path, [block])).losses == []

    block.header["lengths"][-1] += error
    (loss,) = ss.Reader(second_writer.write(tmp_path, [block])).losses
    assert "counts" in loss.reason


@pytest.mark.parametrize("size", [0, 1, 3, 4, 5, 1000, (1 << 20) + 1, 4 << 20])
def test_a_chunk_of_any_size_has_the_right_checksum(tmp_path, size):
    rng = np.random.default_rng(size)
    tag, data = "t" * rng.integers(1, 300), rng.integers(0, 256, size, np.uint8)
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {tag: data})
    (found,) = second_reader.read(tmp_path)  # It checks each checksum.
    assert_same_bits(found.value, data)
