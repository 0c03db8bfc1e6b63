"""What lies beside the event files is named, can be copied, and is never taken for events."""

import gzip
import io
import struct
import tarfile
import zipfile

import pytest
from tensorboard.compat.proto.event_pb2 import Event

import summarystore as ss
from support import command, damage, logs
from support.damage import field

BESIDE = {
    "a/plugins/profile/2026_01_01/host.xplane.pb": b"plane",
    "a/plugins/profile/2026_01_01/host.trace.json.gz": b"trace",
    "a/plugins/Open3D/cloud.1.host.1.msgpack": b"cloud",
    "a/plugins/beholder/frame.summary": b"frame",
    "b/tfdbg_events.1.host.execution": b"dump",
    "b/projector_config.pbtxt": b'embeddings { tensor_name: "w" metadata_path: "words.tsv" }',
    "b/words.tsv": b"one\ntwo\n",
}


def beside(path):
    return command.run_json("verify", path)["beside"]


@pytest.fixture
def source(tmp_path):
    logs.saved(tmp_path / "logs" / "a", logs.foreign(2))
    for name, data in {**BESIDE, "code/plugins/mine/main.py": b"pass"}.items():
        logs.saved(tmp_path / "logs", data, name)
    return tmp_path / "logs"


def test_each_tools_files_are_named_with_their_run(source):
    assert beside(source) == [
        "a/plugins/Open3D/cloud.1.host.1.msgpack: Open3D's geometry, 1 file, 5 bytes",
        "a/plugins/beholder/frame.summary: files of the plugin beholder, 1 file, 5 bytes",
        "a/plugins/profile/2026_01_01: the profiler's traces, 2 files, 10 bytes",
        "b/tfdbg_events.1.host.execution: the debugger's dump (tfdbg), 1 file, 4 bytes",
        "b/projector_config.pbtxt: the projector's embeddings, 2 files, 66 bytes; 1 not read, as "
        "SOURCE has no TensorFlow checkpoint for 'w'",
    ]
    assert command.run_json("ls", source, "--run", "a")["beside"] == beside(source)[:3]
    assert (ss.Reader(source).runs(), ss.Reader(source).verify()) == (["a"], [])


@pytest.mark.parametrize("zipped", [False, True])
def test_copies_keep_their_paths_and_never_replace_other_bytes(tmp_path, source, zipped):
    if zipped:
        with zipfile.ZipFile(tmp_path / "logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in source.rglob("*"):
                archive.write(path, path.relative_to(source))
    source, out = tmp_path / "logs.zip" if zipped else source, tmp_path / "out"
    for _ in range(2):
        assert ss.extract(source, out, copy_beside=True).copied == len(BESIDE)
    assert {name: (out / name).read_bytes() for name in BESIDE} == BESIDE
    assert not (out / "code").exists()

    (out / "b/words.tsv").write_bytes(b"one\nTWO\n")
    with pytest.raises(ss.SummaryStoreError, match="differs"):
        ss.extract(source, out, copy_beside=True)
    assert (out / "b/words.tsv").read_bytes() == b"one\nTWO\n"


def test_a_link_out_of_the_source_is_not_copied(tmp_path, source):
    (source / "a/plugins/profile/key").symlink_to(logs.saved(tmp_path, b"private", "key"))
    with pytest.warns(match="outside SOURCE"):
        assert ss.extract(source, tmp_path / "out", copy_beside=True).copied == len(BESIDE)


@pytest.mark.parametrize("name", ["old.tar", "old.TGZ", "old", "old.tfevents", "tfevents.tar.gz"])
def test_an_archive_in_a_folder_is_mentioned_and_not_opened(tmp_path, name):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.add(logs.saved(tmp_path / "old", logs.foreign(2, "old/")), "events.out.tfevents.1")
    data = gzip.compress(out.getvalue()) if name.lower().endswith("gz") else out.getvalue()
    logs.saved(tmp_path / "logs/run", logs.foreign(2))
    logs.saved(tmp_path / "logs/run/backup", data, name)
    reader, (found,) = ss.Reader(tmp_path / "logs"), beside(tmp_path / "logs")

    assert (reader.runs(), reader.verify(), "old/loss" in reader.tags()) == (["run"], [], False)
    assert command.run_json("ls", tmp_path / "logs", "--run", "run")["beside"] == [found]
    assert ss.extract(tmp_path / "logs", tmp_path / "out", copy_beside=True).copied == 0
    assert found.startswith(f"run/backup/{name}: an archive")


def _strings(*texts):
    return b"".join(field(number, text) for number, text in enumerate(texts, 1))


_TIME = b"\x09" + struct.pack("<d", 1.7e9)
OTHER_RECORDS = {
    "debugger's version": _TIME + field(3, _strings(b"2.22.0", b"debug.Event:1")),
    "source file": _TIME + field(4, _strings(b"/home/train.py", b"host", b"import os" * 999)),
    "stack frame": _TIME + field(6, _strings(b"id_0", b"\x08\x01\x10\x07")),
    "op": _TIME + field(7, _strings(b"Log", b"log_1", b"train_step")),
    "debugged graph": _TIME + field(8, _strings(b"5e1b", b"train_step")),
    "execution": _TIME + field(9, field(1, b"ReadVariableOp") + b"\x10\x01"),
    "trace": _TIME + field(10, _strings(b"5e1b", b"log_1")),
    "example": field(1, field(1, _strings(b"image", field(1, field(1, bytes(5000)))))),
    "a message that opens with a number": b"\x10\x05" + field(5, b"a caption"),
    "text": b"* a line of text",
}


@pytest.mark.parametrize("sort", OTHER_RECORDS)
@pytest.mark.parametrize("name", ["dump", "dump.gz", "events.out.tfevents.2.host"])
def test_records_of_another_format_are_no_events(tmp_path, sort, name):
    data = damage.frame(OTHER_RECORDS[sort]) * 3
    logs.saved(tmp_path / "run", logs.foreign(2))
    path = logs.saved(tmp_path / "other", gzip.compress(data) if ".gz" in name else data, name)
    reader = ss.Reader(tmp_path)

    assert (reader.runs(), reader.verify()) == (["run"], [])
    with pytest.raises(ss.SummaryStoreError, match="not an event file"):
        ss.Reader(path)


@pytest.mark.parametrize(
    "event",
    [
        Event(wall_time=1, graph_def=field(1, _strings(b"x" * 3000, b"Const"))),
        Event(wall_time=1, meta_graph_def=field(1, field(2, b"ops"))),
        Event(wall_time=1, tagged_run_metadata={"tag": "t", "run_metadata": field(1, b"\n\0")}),
        Event(step=3, summary={"value": [{"tag": "x", "image": {"height": 1}}]}),
        Event(wall_time=1, session_log={"status": "START"}),
        Event(wall_time=1),
    ],
)
def test_a_renamed_file_without_a_version_is_still_found(tmp_path, event):
    logs.saved(tmp_path / "run", damage.frame(event.SerializeToString()), "renamed")
    assert ss.Reader(tmp_path).runs() == ["run"]


def test_a_refresh_says_whether_the_folder_has_changed(source):
    reader = ss.Reader(source)
    assert not reader.refresh()
    logs.saved(source / "c", logs.foreign(2))
    assert reader.refresh()
    assert reader.runs() == ["a", "c"]
