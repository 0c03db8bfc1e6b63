"""Every type of record, filled at random, survives encoding, the index, a scan and a copy.

A `Writer` makes only some of what the format can say, so these tests fill a `Log` themselves.
"""

import numpy as np
import pytest

from summarystore._format import (
    columns,
    framing,
)
from summarystore._format.encoder import Encoder
from summarystore._format.records import (
    Chunk,
)
from summarystore._format.tables import ROWS
from support.indexes import assert_index_matches_headers
from support.random_records import (
    comparable,
    decoded,
    random_records,
    random_statistics,
    spelled_out,
    tables_of,
    without_index,
    written,
)


@pytest.mark.parametrize("seed", range(3))
def test_records_come_back_as_they_were_given_also_from_a_copy(tmp_path, seed):
    records = list(random_records(np.random.default_rng(seed)))
    _, *found = decoded(written(tmp_path, records).read_bytes())
    assert list(map(comparable, found)) == list(map(comparable, records))

    encoder = Encoder()
    copy = [*encoder.begin()[1], *[part for record in found for part in encoder.record(record)]]
    assert list(map(comparable, decoded(b"".join(copy)))) == list(map(comparable, records))


@pytest.mark.parametrize("seed", range(3))
def test_the_index_and_a_scan_say_what_the_headers_say(tmp_path, seed):
    rng = np.random.default_rng(seed)
    records = [*random_records(rng), *random_statistics(rng)]
    path = written(tmp_path / "closed", records)
    with np.errstate(all="ignore"):
        assert_index_matches_headers(path)

    tables = tables_of(path)
    assert spelled_out(tables_of(without_index(path, tmp_path / "live"))) == spelled_out(tables)
    for number, chunk in enumerate(record for record in records if isinstance(record, Chunk)):
        entry = tables.entry(number)
        assert (entry.array(), entry.box(entry.array())) == (chunk.array, chunk.box)
        assert entry.inline() in (None, chunk.data)
        assert entry.inline() is None or chunk.array.member


@pytest.mark.parametrize("count", [0, 1, 2, 999, 30_000])
@pytest.mark.parametrize("highest", [1, 256], ids=["zeros", "noise"])
def test_tables_of_any_bytes_are_unpacked_as_they_were(count, highest):
    rng = np.random.default_rng(count)
    given = [rng.integers(0, highest, count * row.itemsize, np.uint8).view(row) for row in ROWS]
    lengths, data = columns.pack(given, b"text")
    found, text = columns.unpack(ROWS, lengths, data)

    assert ([rows.tobytes() for rows in found], text) == ([x.tobytes() for x in given], b"text")
    for wrong in 3, 5:
        with pytest.raises(ValueError, match="counts"):
            columns.unpack(ROWS, [*lengths[:-1], wrong], data)


@pytest.mark.parametrize("size", [0, 1, 3, 4, 5, 1000, (1 << 20) + 1, 4 << 20])
def test_a_frame_is_the_same_with_its_datas_checksum_given(size):
    rng = np.random.default_rng(size)
    start, data = rng.bytes(rng.integers(300)), rng.bytes(size)
    framed = framing.frame(start, data, last_checksum=framing.checksum(data))
    assert b"".join(framed) == b"".join(framing.frame(start + data))
