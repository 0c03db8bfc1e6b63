"""What passes the limits of one record or one file."""

import subprocess
import sys

import numpy as np
import pytest

import summarystore as ss

ROUND_TRIP = """
import resource, sys
import numpy as np
from crc32c import crc32c
import summarystore as ss

def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

array = np.arange(33 << 24, dtype=np.uint32).view(np.float32).reshape(3, -1)
checksum = crc32c(array)
with ss.Writer(sys.argv[1]) as writer:
    writer.write(0, {"x": array})
found = ss.Reader(sys.argv[1]).get("x", 0).read()
assert (found.shape, crc32c(found)) == (array.shape, checksum)
del found
ss.extract(sys.argv[1], sys.argv[2])
assert crc32c(np.load(sys.argv[2] + "/x/00000000.npy", mmap_mode="r")) == checksum
print(peak_mib() - 2 * (array.nbytes >> 20))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux only")
@pytest.mark.slow
def test_an_array_beyond_2_gib_needs_little_more_than_one_copy(tmp_path):
    command = [sys.executable, "-c", ROUND_TRIP, tmp_path / "log", tmp_path / "out"]
    try:
        beyond_mib = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    finally:
        for path in [*tmp_path.glob("log/*"), *tmp_path.glob("out/x/*")]:
            path.unlink()
    print(f"{beyond_mib} MiB beyond the array and its copy")
    assert beyond_mib < 256


@pytest.mark.slow
def test_files_rotate_by_entry_count_and_lose_nothing(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(250_000):
            writer.write(step, {"x": float(step)})

    assert len(list(tmp_path.iterdir())) > 1
    reader = ss.Reader(tmp_path)
    np.testing.assert_array_equal(reader.scalars("x")["value"], np.arange(250_000))
    assert reader.losses == []
