"""After any damage, every untouched record comes back and no wrong value does."""

import collections
import random

import numpy as np
import pytest
from tensorboard.compat.proto.summary_pb2 import Summary

import summarystore as ss
from support import corpus, damage, logs
from support.damage import DAMAGE, Edit


class Original:
    """An undamaged file, and the record behind each of its items."""

    def __init__(self, folder, data):
        self.data, self.spans = data, damage.spans(data)
        records, reader = logs.Records(data), ss.Reader(logs.saved(folder, data))
        self.items = [
            (identity, records.spans(summary, item))
            for summary, item, identity in logs.items(reader)
        ]
        self.everything = collections.Counter(identity for identity, _ in self.items)

    def untouched(self, edits):
        return collections.Counter(
            identity
            for identity, records in self.items
            if not any(edit.touches(*span) for edit in edits for span in records)
        )


def _inner_file(steps):
    return damage.version(10.0) + b"".join(
        damage.scalar("ghost", step, -1.0, 11.0 + step) for step in range(steps)
    )


def _foreign_holding_files():
    inner = _inner_file(200)
    holders = {
        10: damage.tensor("file", "DT_UINT8", [len(inner)], tensor_content=inner),
        30: damage.tensor("file", "DT_STRING", [], "attachments", string_val=[inner]),
        50: Summary.Value(tag="file", image={"encoded_image_string": _inner_file(5)}),
    }
    return damage.version() + b"".join(
        damage.record(step, holders[step]) if step in holders else damage.scalar("loss", step, step)
        for step in range(70)
    )


def _ours_holding_files(folder):
    held = {4: _inner_file(200), 14: logs.ours(folder / "inner", 10, "ghost/")}
    held[24] = b"a header of some archive" + held[4] + bytes(100)
    extra = {step: {"file": np.frombuffer(data, np.uint8)} for step, data in held.items()}
    return logs.ours(folder / "outer", extra=extra)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    makers = {
        "foreign": lambda folder: logs.foreign(),
        "ours": logs.ours,
        "foreign holding files": lambda folder: _foreign_holding_files(),
        "ours holding files": _ours_holding_files,
    }
    made = {name: make(tmp_path_factory.mktemp("made")) for name, make in makers.items()}
    made["second foreign"] = logs.foreign(prefix="second/", start=500.0)
    made["second ours"] = logs.ours(tmp_path_factory.mktemp("made"), prefix="second/")
    return {name: Original(tmp_path_factory.mktemp("whole"), data) for name, data in made.items()}


def check(folder, original, edits, second=None):
    data = damage.apply(original.data, edits)
    must, may = original.untouched(edits), original.everything
    if second:
        data, must, may = data + second.data, must + second.everything, may + second.everything
    reader = ss.Reader(logs.saved(folder, data))
    found = collections.Counter(identity for _, _, identity in logs.items(reader))
    where = [(edit.start, edit.end, len(edit.new)) for edit in edits]
    assert not [identity[:4] for identity in must - found], f"lost after {where}"
    assert not [identity[:4] for identity in found - may], f"invented after {where}"
    # Whole records can go without a trace from a file that does not number them.
    whole = {file.data[a:b] for file in (original, second or original) for a, b in file.spans}
    left = [data[a:b] for a, b in damage.spans(data)]
    if found != may and not (whole.issuperset(left) and b"".join(left) == data):
        assert reader.losses, f"silent after {where}"
    return reader, found


def each_seed(count):
    """The quick tier takes a fifth of the seeds, and the slow tier the rest."""
    quick = pytest.param(range(count // 5), id="first seeds")
    rest = pytest.param(range(count // 5, count), id="more seeds", marks=pytest.mark.slow)
    return pytest.mark.parametrize("seeds", [quick, rest])


ORIGINS = ["foreign", "ours", "foreign holding files", "ours holding files"]


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("origin", ORIGINS)
@each_seed(25)
def test_one_injury_costs_only_the_records_that_it_touches(
    tmp_path, originals, origin, kind, seeds
):
    for seed in seeds:
        original = originals[origin]
        check(tmp_path, original, damage.edits(random.Random(seed), original.data, [kind]))


@pytest.mark.parametrize("origin", ["foreign", "ours"])
@each_seed(100)
def test_several_injuries_cost_only_the_records_that_they_touch(tmp_path, originals, origin, seeds):
    for seed in seeds:
        rng, original = random.Random(seed), originals[origin]
        check(tmp_path, original, damage.edits(rng, original.data, rng.choices([*DAMAGE], k=5)))


@pytest.mark.parametrize("second", ["second foreign", "second ours"])
@pytest.mark.parametrize("origin", ORIGINS)
@each_seed(20)
def test_a_torn_file_followed_by_another_gives_both(tmp_path, originals, origin, second, seeds):
    original = originals[origin]
    for seed in seeds:
        cut = Edit(random.Random(seed).randrange(len(original.data)), len(original.data), b"")
        check(tmp_path, original, [cut], originals[second])


@pytest.mark.parametrize("origin", ["foreign holding files", "ours holding files"])
def test_a_file_in_a_payload_stays_there_when_its_record_loses_its_head(
    tmp_path, originals, origin
):
    original = originals[origin]
    for start, end in original.spans:
        if b"ghost" in original.data[start:end]:
            for size in (1, 8, 12, 13, 30, 60, 200):
                check(tmp_path, original, [Edit(start, start + size, bytes(size))])
                check(tmp_path, original, [Edit(0, start + size, b"")])
            for short in (1, 2, 4, 5, 20):
                check(tmp_path, original, [Edit(end - short, len(original.data), b"")])


@pytest.mark.parametrize(
    "case", ["generated/tf-v2", "generated/torch", "public/lightning-repeated-hparams"]
)
@each_seed(40)
def test_real_logs_give_all_that_is_untouched(tmp_path, case, seeds):
    file = min(corpus.logdir(case).glob("*tfevents*"))
    original = Original(tmp_path / "whole", file.read_bytes())
    # A mesh is one summary made of several records, and so changes when it loses some.
    meshes = {identity[0] for identity in original.everything if identity[2] == "mesh"}
    safe = [span for identity, spans in original.items if identity[0] in meshes for span in spans]
    for seed in seeds:
        rng = random.Random(seed)
        edits = damage.edits(rng, original.data, rng.choices([*DAMAGE], k=2))
        if not any(edit.touches(*span) for edit in edits for span in safe):
            check(tmp_path, original, edits)


@pytest.mark.parametrize("origin", ["foreign", "ours"])
def test_a_record_whose_header_alone_is_damaged_is_recovered(tmp_path, originals, origin):
    original = originals[origin]
    start, _ = max(original.spans[:-1], key=lambda span: span[1] - span[0])
    header = original.data[start : start + 12]
    flips = [int.from_bytes(header, "little") ^ 1 << bit for bit in range(0, 96, 5)]
    ruined = [bytes(12), b"\xff" * 12, *(number.to_bytes(12, "little") for number in flips)]
    for new in ruined:
        path = logs.saved(tmp_path, damage.apply(original.data, [Edit(start, start + 12, new)]))
        assert logs.contents(path) == original.everything
        assert [(loss.start, loss.end) for loss in ss.Reader(path).losses] == [(start, start + 12)]


@pytest.mark.parametrize("kind", ["flipped bit", "zeroed page", "inserted bytes", "lost start"])
@each_seed(20)
def test_our_losses_name_every_tag_and_step(tmp_path, originals, kind, seeds):
    original = originals["ours"]
    before_index = original.data[: original.spans[-1][0] - damage.PAGE]
    for seed in seeds:
        edits = damage.edits(random.Random(seed), before_index, [kind])
        reader, found = check(tmp_path, original, edits)
        named = {(loss.tag, loss.step) for loss in reader.losses if loss.start is not None}
        assert named - {(None, None)} == {identity[:2] for identity in original.everything - found}


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_whole_records_that_are_cut_out_of_our_file_are_named(tmp_path, originals, stride):
    original = originals["ours"]
    starts = [start for start, _ in original.spans[2:]]
    cuts = [(0, end) for end in starts] + list(zip(starts, starts[3:], strict=False))
    for start, end in cuts[::stride]:
        reader, found = check(tmp_path, original, [Edit(start, end, b"")])
        named = {(loss.tag, loss.step) for loss in reader.losses} - {(None, None)}
        assert named == {identity[:2] for identity in original.everything - found}
        assert {(loss.start, loss.end) for loss in reader.losses} == {(start, start)}


def test_records_that_are_there_twice_are_no_loss(tmp_path, originals):
    original = originals["ours"]
    start, end, later = (original.spans[number][0] for number in (5, 9, 20))
    data = damage.apply(original.data, [Edit(later, later, original.data[start:end])])
    path = logs.saved(tmp_path, data)
    assert logs.contents(path) == original.everything
    assert ss.Reader(path).losses == []


@pytest.mark.parametrize("tags", [["loss", "count"], ["weights"]], ids=["scalars", "array"])
def test_a_file_without_an_index_still_names_its_loss(tmp_path, originals, tags):
    """The scalars of a write share a record. An unfinished end is one loss, whatever it held."""
    original = originals["ours"]
    ((start, end),) = next(at for identity, at in original.items if identity[:2] == (tags[0], 10))
    unclosed = original.data[: original.spans[-1][0]]
    damaged = damage.apply(unclosed, [Edit(end - 4, end, b"oops")])
    for data, named in (unclosed[: end - 5], tags[:1]), (damaged, tags):
        losses = ss.Reader(logs.saved(tmp_path, data)).losses
        assert [(loss.file, loss.start, loss.tag, loss.step) for loss in losses] == [
            ("events.out.tfevents.1.host", start, tag, 10) for tag in named
        ]


def test_damage_in_a_large_log_shows_when_the_value_is_read(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(3):
            writer.write(step, {"big": np.full(3 << 20, step, np.uint8)})
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage.apply(file.read_bytes(), [Edit(4 << 20, (4 << 20) + 1, b"\xff")]))
    reader = ss.Reader(tmp_path)

    with pytest.raises(ss.CorruptDataError, match="checksum"):
        reader.get("big", 1).read()
    assert [(loss.tag, loss.step) for loss in reader.losses] == [("big", 1)]
    assert [(loss.tag, loss.step) for loss in reader.verify()] == [("big", 1)]
    assert reader.get("big", 2).read().all()


def _ruined_record():
    return damage.scalar("loss", 1, 1.0)[:-1] + b"?"


@pytest.mark.parametrize(
    "pattern",
    [
        b"\0",
        b"\xff",
        b"\1\0\0\0\0",
        damage.header(1 << 20),
        b"".join(damage.header(3_000_000 + n) for n in range(5000)),
        _ruined_record(),
        random.Random(0).randbytes(1 << 20),
    ],
    ids=["zeros", "ones", "lengths", "a header", "many headers", "a ruined record", "noise"],
)
def test_records_are_found_after_megabytes_of_damage(tmp_path, pattern):
    before, after = logs.foreign(), logs.foreign(prefix="later/", start=2000.0)
    path = logs.saved(tmp_path, before + pattern * ((6 << 20) // len(pattern)) + after)
    reader = ss.Reader(path)

    assert len(reader.summaries(kind="scalar")) == 240
    assert reader.losses[0].start == len(before)
    assert len(reader.losses) < 100


def test_a_damaged_log_is_followed_as_it_grows(tmp_path):
    data = bytearray(logs.foreign())
    data[500] ^= 1
    reader = ss.Reader(logs.saved(tmp_path, b""), live=True)
    for size in [*range(7, len(data), 997), len(data)]:
        path = logs.saved(tmp_path, bytes(data[:size]))
        reader.refresh()
        assert list(reader.summaries()) == list(ss.Reader(path).summaries())
    assert reader.losses == ss.Reader(path).losses != []


@pytest.mark.parametrize("junk", [b"J", b"JUNK", b"not a record at all" * 9, bytes(100)])
@pytest.mark.parametrize("first", [b"", damage.version()], ids=["no version", "version"])
def test_junk_between_records_costs_none_of_them(tmp_path, first, junk):
    parts = [b"".join(damage.scalar("loss", 9 * n + i, i) for i in range(9)) for n in range(4)]
    reader = ss.Reader(logs.saved(tmp_path, first + junk.join(parts) + junk))
    assert reader.steps().tolist() == list(range(36))
    assert [loss.end - loss.start for loss in reader.losses] == [len(junk)] * 4


@pytest.mark.slow
def test_an_event_file_spread_over_several_chunks_stays_data(tmp_path):
    inner = np.frombuffer(_inner_file(500) * 450, np.uint8)
    data = logs.ours(tmp_path / "made", steps=3, extra={1: {"file": inner}})
    chunks = [span for span in damage.spans(data) if span[1] - span[0] > 1 << 20]
    assert len(chunks) == 3
    start, end = chunks[1]
    for edit in (
        Edit(start, start + 4096, bytes(4096)),
        Edit(0, start + 4096, b""),
        Edit(start + 999, start + 999, b"inserted"),
        Edit(end - 999, len(data), b""),
    ):
        reader = ss.Reader(logs.saved(tmp_path / "damaged", damage.apply(data, [edit])))
        assert reader.verify()
        assert "ghost" not in reader.tags()
        assert not reader.get("file", 1).complete


def test_a_long_run_of_scalars_loses_only_what_is_touched(tmp_path):
    data = damage.version() + b"".join(damage.scalar("x", step, step) for step in range(20_000))
    spans = damage.spans(data)[1:]
    for seed in range(10):
        rng = random.Random(seed)
        edits = damage.edits(rng, data, rng.choices(["flipped bit", "noise", "zeroed page"], k=4))
        points = ss.Reader(logs.saved(tmp_path, damage.apply(data, edits))).scalars("x")
        untouched = [n for n, span in enumerate(spans) if not any(e.touches(*span) for e in edits)]
        assert set(untouched) <= set(points["step"].tolist())
        assert np.array_equal(points["step"], points["value"])
        assert np.array_equal(points["step"] + 1001.0, points["wall_time"])


def test_scalars_of_ours_are_the_same_from_a_scan_as_from_the_index(tmp_path):
    """There are enough of them to be scanned in bulk, with steps of every length."""
    with ss.Writer(tmp_path / "closed") as writer:
        for step in [*range(-30, 30), *range(1 << 40, (1 << 40) + 30)]:
            loss = np.nan if step == 7 else step / 3
            writer.write(step, {"loss": loss, "count": np.int64(step), "done": np.bool_(step % 2)})
            writer.write(step, {"rate": np.float16(step % 100)})
    (file,) = (tmp_path / "closed").iterdir()
    data = file.read_bytes()
    logs.saved(tmp_path / "unclosed", data[: damage.spans(data)[-1][0]], file.name)

    def everything(folder):
        reader = ss.Reader(tmp_path / folder)
        assert (reader.losses, [s.step for s in reader.first_nonfinite()]) == ([], [7])
        return [
            (s.tag, s.step, s.wall_time, s.call, s.order, s.job, s.dtype, s.read().tobytes())
            for s in reader.summaries()
        ]

    assert len(everything("closed")) == 360
    assert everything("unclosed") == everything("closed")
