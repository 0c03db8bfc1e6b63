"""Small logs to extract, and ways to look at what came out."""

import csv
import hashlib
import json

import numpy as np

import summarystore as ss


def write(logdir, *steps):
    """Writes (step, values) pairs with one writer, and so to one new event file."""
    with ss.Writer(logdir) as writer:
        for step, values in steps:
            writer.write(step, values)
    return logdir


def photos(count, seed=0, side=8):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)


def tree(folder):
    """Every file below `folder`, hidden ones too, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def names(folder):
    return sorted(set(tree(folder)) - {"manifest.jsonl"})


def manifest(folder):
    """The manifest's lines by path, once they are seen to match the files."""
    text = (folder / "manifest.jsonl").read_text(encoding="utf-8")
    lines = {line["path"]: line for line in map(json.loads, text.splitlines())}
    for path, line in lines.items():
        data = (folder / path).read_bytes()
        assert (line["sha256"], line["size_bytes"]) == (hashlib.sha256(data).hexdigest(), len(data))
    return lines


def points(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def flip_a_bit(logdir, within):
    """Damages the record that holds the bytes `within`."""
    (file,) = [path for path in logdir.glob("*tfevents*") if within in path.read_bytes()]
    data = bytearray(file.read_bytes())
    data[data.index(within) + len(within) // 2] ^= 1
    file.write_bytes(data)
