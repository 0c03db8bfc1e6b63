"""Seeded records of every type, and logs filled with them by way of `Log`."""

import numpy as np

import summarystore as ss
from summarystore._format import (
    codecs,
    dtypes,
    events,
    framing,
    stats,
)
from summarystore._format.records import (
    Array,
    Box,
    Call,
    Chunk,
    Note,
    Row,
    Scalars,
    ScalarValue,
    Source,
    StepStatistics,
    StockCopy,
)
from summarystore._storage import Location
from summarystore._write.log import Log
from support import damage, logs
from support.arrays import DTYPES, random_bits

JOB = "0123456789abcdef"
REAL = [d for d in map(np.dtype, DTYPES) if "complex" not in d.name and d.itemsize <= 8]
TAGS = ["a", "bb", "loss", 'é\n"', "t" * 200]
NAMES = ["a", 'é\n"', "not UTF-8 \udce9"]
EXTREMES = [
    0,
    127,
    128,
    16_383,
    16_384,
    2_097_151,
    2_097_152,
    -1,
    1 << 40,
    -(1 << 63),
    (1 << 63) - 1,
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_call(rng):
    def numbers():
        return tuple(pick(rng, EXTREMES) for _ in range(rng.integers(3)))

    now = rng.uniform(0, 2e9)
    return Call(
        job=JOB,
        id=int(rng.integers(1 << 64, dtype=np.uint64)),
        count=int(rng.integers(1, 9)),
        step=pick(rng, EXTREMES),
        wall_time=now,
        clock=pick(rng, [now, 5.0]),
        order=numbers(),
        at=numbers(),
        host=pick(rng, [0, 3]),
        ignores_inf=pick(rng, [False, True]),
    )


def plain_call(step, number, now):
    """A call of statistics, whose id and order are `number`."""
    return Call(job=JOB, id=number, count=0, step=step, wall_time=now, clock=now, order=(number,))


def random_scalars(rng):
    """A call that is made again and again, as a scan in bulk needs, with its numbers changing."""
    call, tags = random_call(rng), rng.permutation(TAGS)[: rng.integers(1, 4)].tolist()
    types = [pick(rng, REAL) for _ in tags]
    for _ in range(pick(rng, [1, 40])):
        with np.errstate(all="ignore"):
            drawn = [random_bits(rng, dtype, ()) for dtype in types]
            values = [
                ScalarValue(tag=t, dtype=x.dtype.name, bits=x.tobytes(), number=float(x))
                for t, x in zip(tags, drawn, strict=True)
            ]
        fresh = random_call(rng)
        order = fresh.order[:1] + call.order[1:] if fresh.order and call.order else call.order
        step = pick(rng, [call.step, call.step ^ 1, call.step ^ 64, fresh.step])
        again = call.replace(id=fresh.id, step=step, order=order, clock=fresh.clock)
        yield Scalars(call=again, values=values)


def random_chunk(rng):
    call, items = random_call(rng), int(rng.integers(1, 4))
    if is_text := rng.random() < 0.3:
        data = np.array([pick(rng, [*TAGS, "", "\ud800"]) for _ in range(items)], object)
    else:
        data = random_bits(rng, pick(rng, DTYPES), (items, *rng.integers(0, 4, 2)))
    codec, dtype = (codecs.STRINGS, dtypes.STRINGS) if is_text else (codecs.RAW, data.dtype.name)
    is_cropped = items == 1 and not is_text
    size = (1, 5, 5) if is_cropped else data.shape
    shape, start = (items + 2, *size[1:]), (2, *[0] * (data.ndim - 1))
    array = Array(
        call=call,
        tag=pick(rng, TAGS),
        kind="tensor",
        dtype=dtype,
        shape=shape,
        batch=True,
        attrs={},
        member="fields/x",
    )
    box = Box(start=start, size=size, codec=codec, extent=data.shape if is_cropped else None)
    if not is_text and rng.random() < 0.7:
        source = pick(rng, [None, Source(shape=(7, 1), dtype="int8")])
        attrs = {"k": [1, pick(rng, NAMES)]}
        array = array.replace(member="", members=("ids",), attrs=attrs, source=source)
        measures = stats.measures(data, ignores_inf=call.ignores_inf)
        box = box.replace(names=tuple(NAMES[:items]), stats=measures)
    return Chunk(array=array, box=box, data=bytes(codecs.encode(codec, data)))


def random_records(rng):
    for _ in range(30):
        yield from random_scalars(rng)
        yield random_chunk(rng)
    value = damage.Summary.Value(tag="a/3", simple_value=1).SerializeToString()
    yield StockCopy(call=random_call(rng), tag="a", kind="tensor", value=value)
    yield Note(wall_time=4.0, fields={"event": "restart", "step": 7}, job=JOB)


def opened(folder):
    log = Log(Location(folder), JOB)
    log.open()
    return log


def written(folder, records):
    log = opened(folder)
    for record in records:
        log.add_scalars([record]) if isinstance(record, Scalars) else log.add(record)
    log.close()
    (path,) = folder.iterdir()
    return path


def decoded(data):
    payloads = [framing.unframe(data[start:end]) for start, end in damage.spans(data)]
    found = map(events.decode, map(events.parse_event, payloads))
    return [each.record for each in found if each and each.record]


def comparable(record):
    """A scalar's float may be NaN, and its bits say more."""
    if isinstance(record, Scalars):
        return record.call, [value.replace(number=0.0) for value in record.values]
    return record


def tables_of(path):
    (file,) = ss.Reader(path).log.files()
    return file.tables


def spelled_out(tables):
    """The tables' rows with their lines looked up, since lines may be numbered in any order."""
    lines = {"context", "series", "array", "box", "names", "tags", "tally"}
    return [
        [tables.lines[row[name]] if name in lines else row[name] for name in rows.dtype.names]
        for rows in tables.rows
        for row in rows
    ], list(tables.notes)


def without_index(path, folder):
    data = path.read_bytes()
    return logs.saved(folder, data[: damage.spans(data)[-1][0]])


def random_statistics(rng, tags=40, steps=60):
    rows = tuple(
        Row(
            tag=f"layer{n % tags}",
            dtype="bfloat16",
            shape=(2, n),
            at=(n // tags,),
            offset=n,
            ignores_inf=n % 3 == 0,
        )
        for n in range(2 * tags)
    )
    for step in range(steps):
        some = pick(rng, [rows, rows, rows[:1], rows[7:20]])
        values = (
            rng.normal(size=(len(some), 7)).astype(pick(rng, [np.float32, float])).astype(float)
        )
        values[:, 4:] = rng.random((len(some), 3)) < 0.02
        call = plain_call(3 * step, step * 99, step)
        call = call.replace(id=(call.id - 50) % 2**64, at=pick(rng, [(), (5,)]))
        yield StepStatistics(call=call, rows=some, values=values)
