"""Small logs of every origin, and what a reader gets out of them."""

import collections
import io
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

import summarystore as ss
from support import damage


def png(seed: int, size: int = 12, image_format: str = "PNG") -> bytes:
    out = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (size, size + 1, 3), np.uint8)
    Image.fromarray(pixels).save(out, image_format)
    return out.getvalue()


def foreign(steps: int = 60, prefix: str = "", start: float = 1000.0) -> bytes:
    """Scalars, with a legacy image and a tensor now and then."""
    records = [damage.version(start)]
    for step in range(steps):
        time = start + 1 + step
        records += [damage.scalar(prefix + tag, step, step / 7, time) for tag in ("loss", "acc")]
        if step % 6 == 0:
            image = Summary.Value(tag=prefix + "image", image={"encoded_image_string": png(step)})
            content = random.Random(step).randbytes(200)
            tensor = damage.tensor(prefix + "weights", "DT_INT32", [50], tensor_content=content)
            records += [damage.record(step, value, wall_time=time) for value in (image, tensor)]
    return b"".join(records)


def ours(folder: Path, steps: int = 30, prefix: str = "", extra=None) -> bytes:
    """One closed file of scalars, tensors and batches of images. `extra` maps steps to values."""
    rng = np.random.default_rng(0)
    with ss.Writer(folder) as writer:
        for step in range(steps):
            writer.write(step, {prefix + "loss": np.float32(step / 7), prefix + "count": step})
            if step % 5 == 0:
                images = ss.Image(rng.integers(0, 256, (3, 10, 11, 3), np.uint8))
                writer.write(step, {prefix + "image": images, prefix + "weights": rng.random(40)})
            if extra and step in extra:
                writer.write(step, extra[step])
    (file,) = folder.iterdir()
    return file.read_bytes()


def round_trip(folder: Path, value) -> ss.Summary:
    """Writes one value as "x", and gives its summary from a log that has lost nothing."""
    with ss.Writer(folder) as writer:
        writer.write(7, {"x": value})
    reader = ss.Reader(folder)
    assert reader.losses == []
    return reader.get("x", 7)


def saved(folder: Path, data: bytes, name: str = "events.out.tfevents.1.host") -> Path:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def items(reader: ss.Reader):
    """Yields each item that can be read, as its summary, its position and what identifies it."""
    for summary in reader.summaries():
        for item in range(summary.count):
            try:
                data = summary.encoded(item)
            except ss.CorruptDataError:
                continue
            yield summary, item, (summary.tag, summary.step, summary.kind, item, data)


class Records:
    """Finds the records that hold a summary in an undamaged file, by what they say themselves."""

    def __init__(self, data: bytes):
        self._events = collections.defaultdict(list)
        for start, end in damage.spans(data):
            event = Event.FromString(data[start + 12 : end - 4])
            self._events[event.step].append(((start, end), event))

    def spans(self, summary: ss.Summary, item: int = 0) -> list[tuple[int, int]]:
        events = self._events[summary.step]
        found = [span for span, event in events if _holds(event, summary, item)]
        assert found, f"No record holds {summary}"
        return found


def _holds(event: Event, summary: ss.Summary, item: int) -> bool:
    tags = [value.tag for value in event.summary.value]
    if summary.kind == "mesh":  # Its parts each have a time of their own, and a suffix to its tag.
        return any(tag.startswith(summary.tag) for tag in tags)
    if event.wall_time != summary.wall_time:
        return False
    if not tags:
        return event.WhichOneof("what") == summary.attrs.get("event_field")
    plugin = event.summary.value[0].metadata.plugin_data
    if plugin.plugin_name == "summarystore" and plugin.content.startswith(b"{"):
        header = json.loads(plugin.content)
        if header["type"] != "chunk" or header["tag"] != summary.tag or "member" in header:
            return False
        return not summary.batch or 0 <= item - header["start"][0] < header["box"]["size"][0]
    return summary.tag in tags


def contents(path) -> collections.Counter:
    return collections.Counter(identity for _, _, identity in items(ss.Reader(path)))
