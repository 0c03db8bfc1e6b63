"""Fuzzes the parsers with atheris: `python tools/fuzz.py TARGET [LIBFUZZER_OPTION...]`.

Targets:
  file     any bytes as an event file: framing, salvage and gzip
  events   payloads that are given good checksums: every writer's values, ours included
  index    the tables inside our index and our blocks of statistics, which are given a good
           deflate stream and checksum

Each input is opened, listed, read and repaired. Anything but a SummaryStoreError is a finding, as
is more time or memory than libFuzzer allows. Findings are saved as crash-* files in the current
folder; pass one as the option to run it again.
"""

import contextlib
import gzip
import random
import re
import shutil
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["summarystore"]):
    import summarystore as ss
    from summarystore._format import events, framing, wire
    from summarystore._read.summary import body_of
    from summarystore._repair import repair
    from summarystore._salvage.frames import Frame
    from summarystore._salvage.scan import Damage, scan_batches

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
FORMATS = Path(__file__).resolve().parents[1] / "tests" / "formats"
SEPARATOR = b"\n--record--\n"
_MAX_SEED_BYTES = 3000
_MAX_SUMMARIES = 40
_JSON_VALUE = re.compile(rb'(?<=[:,\[])(?:"[^"]*"(?!:)|[-\d.e]+|true|\[[-\d,]*\]|\{[^{}]*\})')
_TEXT_BYTES = re.compile(rb'(?<="text_bytes":)\d+|(?<=,)\d+(?=\](?:,"host":\d+)?\}(?:\n--|$))')
_JSON_ODDITIES = (
    b'0 -1 1 2 4000000000 1000000000000000 99999999999999999999 0.5 1e999 NaN true null "" "x" '
    b'"\\ud800" [] [0] [[]] [4000000000,2,2,3] {} "utf8" "bool" "complex64" "bfloat16" "int4" '
    b'"jpeg" "padding" "scalar" "audio" "video" "histogram" "file" "hparams" "note" "index" '
    b'"strings" "statistics" "table" "ids" "sizes" "0123456789abcdef" [1099511627776,0]'
).split()
_PLUGINS = ["", "scalars", "images", "audio", "histograms", "pr_curves", "mesh", "text", "hparams"]
_SIZES = [0, 1, 2, 3, 6, -1, 1 << 16, 1 << 31, 1 << 62]


def framed(payload: bytes) -> bytes:
    return b"".join(framing.frame(payload))


def scanned(data: bytes) -> Iterator[Frame | Damage]:
    for found in scan_batches(lambda offset, size: data[offset : offset + size], len(data)):
        yield from [found] if isinstance(found, Damage) else found.records()


def payloads(data: bytes) -> list[bytes]:
    return [bytes(found.payload) for found in scanned(data) if isinstance(found, Frame)]


def mutate_json(text: bytes, rng: random.Random) -> bytes:
    tokens = list(_JSON_VALUE.finditer(text))
    if not tokens:
        return text
    token = rng.choice(tokens)
    new = rng.choice([rng.choice(_JSON_ODDITIES), rng.choice(tokens)[0]])
    return text[: token.start()] + new + text[token.end() :]


def mutate_event(payload: bytes, rng: random.Random) -> bytes:
    event = events.parse_event(payload)
    value = rng.choice(event.summary.value)
    plugin, tensor = value.metadata.plugin_data, value.tensor
    choice = rng.randrange(6)
    if events.is_ours(event) and choice:
        plugin.content = mutate_json(plugin.content, rng)
    elif choice == 1:
        plugin.plugin_name = rng.choice(_PLUGINS)
    elif choice == 2:
        tensor.dtype = rng.randrange(35)
    elif choice == 3:
        rng.choice(tensor.tensor_shape.dim).size = rng.choice(_SIZES)
    elif choice == 4:
        tensor.tensor_shape.dim.add(size=rng.choice(_SIZES))
    else:
        tensor.ClearField(rng.choice(tensor.ListFields())[0].name)
    return event.SerializeToString()


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Half the time, changes one field and keeps the rest valid, which byte edits rarely do."""
    rng, parts = random.Random(seed), data.split(SEPARATOR)
    if rng.random() < 0.5 and sys.argv[1] != "file":
        number = rng.randrange(len(parts))
        change = mutate_json if sys.argv[1] == "index" else mutate_event
        with contextlib.suppress(ss.CorruptDataError, IndexError):
            parts[number] = change(parts[number], rng)
            return SEPARATOR.join(parts)[:max_size]
    return atheris.Mutate(data, max_size)


def check_coverage(data: bytes) -> None:
    """Records and damage must tile the file."""
    position = 0
    for found in scanned(data):
        if isinstance(found, Frame):
            start, end = found.offset, found.end
        else:
            start, end = found.start, found.start if found.mended else found.end
        assert start == position <= end
        position = end
    assert position == len(data)


def attempt(action: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(ss.SummaryStoreError):
        action(*arguments)


def export(summary: ss.Summary) -> None:
    body = body_of(summary)
    for item in range(min(summary.count, 3)):
        for extension in body.files(item):
            b"".join(body.stream(item, extension))


def use(data: bytes, scratch: Path) -> None:
    path = scratch / "events.out.tfevents.1"
    path.write_bytes(data)
    shutil.rmtree(scratch / "repaired", ignore_errors=True)
    with contextlib.suppress(ss.SummaryStoreError):
        reader = ss.Reader(path)
        (
            repr(reader),
            reader.describe(),
            reader.first_nonfinite(),
            str(reader.check()),
            list(map(str, reader.losses)),
        )
        for curve in reader.curves()[:_MAX_SUMMARIES]:
            attempt(reader.scalars, curve)
        for tag in reader.tags()[:_MAX_SUMMARIES]:
            for read in reader.statistics, reader.table, reader.done:
                with contextlib.suppress(KeyError):  # The tag holds nothing of the sort.
                    attempt(read, tag)
        for summary in reader.summaries(current=True)[:_MAX_SUMMARIES]:
            for name in "shape", "dtype", "names", "attrs", "stats", "order", "count", "at", "call":
                attempt(getattr, summary, name)
            with contextlib.suppress(ValueError):  # Items may differ in size.
                attempt(summary.read)
            attempt(lambda summary: dict(summary.arrays), summary)
            attempt(export, summary)
        repair(path, scratch / "repaired")


def inflated(payload: bytes) -> bytes | None:
    """The header and the tables of an index or a block, for a mutator to work on."""
    with contextlib.suppress(ss.CorruptDataError):
        content, data = map(bytes, wire.carried(payload))
        if events.parse_header(content).type in ("index", "statistics"):
            return content + SEPARATOR + zlib.decompressobj().decompress(data)
    return None


def targets(scratch: Path) -> dict[str, tuple[Callable[[bytes], None], list[bytes]]]:
    """Each target's function and seeds."""
    ours = [file.read_bytes() for file in sorted(FORMATS.glob("version_*/*tfevents*"))]
    logs = [*ours, *(file.read_bytes() for file in sorted(CORPUS.glob("generated/**/*tfevents*")))]
    small = [[p for p in payloads(log) if len(p) < _MAX_SEED_BYTES] for log in logs]
    groups = [log[first : first + 3] for log in small for first in range(0, len(log), 3)]
    groups += [[payload] * 20 for log in small for payload in [p for p in log if b"loss" in p][:1]]
    files = [b"".join(map(framed, group)) for group in groups[::5]]
    holder = b"".join(wire.carrier(1.0, 1, b"{}", files[1]))

    # By how each seed starts: the records before it, and the bytes that its tables take.
    places: dict[bytes, tuple[bytes, int]] = {}
    packed = []
    for records in map(payloads, ours):
        for number, seed in enumerate(map(inflated, records)):
            if seed and (text := _TEXT_BYTES.search(seed)):
                row_bytes = len(seed.partition(SEPARATOR)[2]) - int(text[0])
                places[seed.partition(b',"type"')[0]] = (
                    b"".join(map(framed, records[:number])),
                    row_bytes,
                )
                packed.append(seed)

    def file_target(data: bytes) -> None:
        check_coverage(data)
        use(data, scratch)

    def events_target(data: bytes) -> None:
        use(b"".join(map(framed, data.split(SEPARATOR))), scratch)

    def index_target(data: bytes) -> None:
        header, _, tables = data.partition(SEPARATOR)
        before, row_bytes = places.get(header.partition(b',"type"')[0], (b"", 0))
        header = _TEXT_BYTES.sub(b"%d" % (len(tables) - row_bytes), header)
        trailer = len(before).to_bytes(8, "little") + b"SSINDEX1" if b'"index"' in header else b""
        use(
            before + b"".join(wire.carrier(1.0, 0, header, zlib.compress(tables) + trailer)),
            scratch,
        )

    whole = [*ours, gzip.compress(ours[-1]), files[0] + holder + files[0]]
    return {
        "file": (file_target, [*files, *whole]),
        "events": (events_target, [SEPARATOR.join(group) for group in groups]),
        "index": (index_target, packed),
    }


def main() -> None:
    if sys.argv[1:2] not in (["file"], ["events"], ["index"]):
        sys.exit(__doc__)
    warnings.simplefilter("error")
    # libFuzzer ends the process itself, so the scratch folder is reused instead of removed.
    scratch = Path(tempfile.gettempdir()) / f"summarystore-fuzz-{sys.argv[1]}"
    (scratch / "seeds").mkdir(parents=True, exist_ok=True)
    target, seeds = targets(scratch)[sys.argv[1]]
    for number, seed in enumerate(seeds):
        (scratch / "seeds" / str(number)).write_bytes(seed)
    options = sys.argv[2:]
    inputs = [] if any(not o.startswith("-") for o in options) else [str(scratch / "seeds")]
    arguments = [sys.argv[0], "-timeout=10", "-rss_limit_mb=1024", *options, *inputs]
    atheris.Setup(arguments, target, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
