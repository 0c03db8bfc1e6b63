"""How long `ss.explain` takes on the step at which examples/diverge.py fails.

The first call compiles each operation, and so is what a user waits for.
"""

import sys
import tempfile
import time
from pathlib import Path

import jax

import summarystore as ss

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import diverge


def main() -> None:
    params = jax.jit(diverge.model.init)(jax.random.key(0), diverge.batch(0)[:, :-1])
    with tempfile.TemporaryDirectory() as folder:
        diverge.train(Path(folder), params)
        reader = ss.Reader(folder)
        inputs = reader.tree("inputs", reader.check()[0].step, like=(params, diverge.batch(0)))
    for which in ("first", "second"):
        start = time.perf_counter()
        found = ss.explain(jax.grad(diverge.loss_of), *inputs)
        assert found is not None
        print(f"The {which} call names {found.op} in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
