"""Queues a write of JAX arrays that is made outside any trace, without waiting for the device.

If the arrays can be read for free, `write` hands them to `_write.host` as numpy. Otherwise `submit`
makes a `Pending` of them, as if they were a program's outputs, and the path goes on in `fetch`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from summarystore._arrays import is_array, is_tracer
from summarystore._jax import fetch, reduce, sharding
from summarystore._jax.detached import DetachedSpec, detach
from summarystore._jax.pending import Outgoing, OutputPlan, Pending, take_arrays
from summarystore._write import host
from summarystore._write.failures import describe
from summarystore._write.model import Controls, WriteSpec
from summarystore._write.queue import WriteQueue


def write(target: WriteQueue, spec: WriteSpec, controls: Controls) -> None:
    """Queue a call, given those of its controls that are JAX arrays."""
    may_keep = spec.may_keep
    spec, controls = _with_ready_arrays_on_host(target, spec, controls)
    # A `keep` that has turned out to be false ends the write here, and is a good step.
    if "step" in spec.known and may_keep and spec.is_unscheduled(spec.known):
        target.budgets.count(spec.call_site, spec.known["step"])
    if spec.is_never_due:
        return
    if controls or not spec.is_on_host:
        submit(*detach(spec, controls))
    else:
        host.write(target, spec)


def _with_ready_arrays_on_host(
    target: WriteQueue, spec: WriteSpec, controls: Controls
) -> tuple[WriteSpec, dict[str, jax.Array]]:
    """Return an eager call with numpy in place of the JAX arrays that can be read for free.

    These are controls that are ready, and values that are ready and lie on one CPU device. If that
    leaves nothing on a device, the write needs no copy there and no fetch.
    """
    known, traced = dict(spec.known), {}
    for name, control in controls.items():
        if _is_ready_here(control, f"An option for {describe(spec.tags)}"):
            known[name] = sharding.whole(control).item()
        else:
            traced[name] = control
    if "step" in controls and "step" in known and controls["step"].dtype.itemsize < 8:
        target.failures.check_step(spec.tags[0], known["step"])
    spec = dataclasses.replace(spec, known=known)
    # With `keep`, the arrays are looked at anyway. A donated one would else show at the bad step.
    if spec.is_never_due and "keep" not in controls:
        return spec, traced

    def viewed(array: Any, tag: str) -> Any:
        if not (is_array(array) and _is_ready_here(array, repr(tag))):
            return array
        first, *others = array.sharding.device_set
        return array if others or first.platform != "cpu" else sharding.whole(array)

    values = [
        value.with_arrays({name: viewed(x, value.tag) for name, x in value.arrays.items()})
        for value in spec.values
    ]
    return dataclasses.replace(spec, values=values), traced


def _is_ready_here(array: Any, label: str) -> bool:
    if is_tracer(array):
        raise TypeError(
            f"{label} is a tracer that has escaped from its JAX transformation. Write it inside "
            "the transformed function, or return it from there."
        )
    if array.is_deleted():
        raise ValueError(
            f"{label} has been deleted, as a donated array is. Write it before the call that "
            "donates it."
        )
    return jax.process_count() == 1 and array.is_ready()


def submit(spec: DetachedSpec, operands: Sequence[jax.Array]) -> None:
    """Copy and reduce a write's arrays on the device, and queue a fetch of the results."""
    controls, values = spec.split(operands)
    lanes = np.shape(operands[0]) if controls else ()
    pending = Pending(
        spec=spec, lanes=lanes, controls={name: Outgoing(array=x) for name, x in controls.items()}
    )
    checks, measures = spec.checks_nonfinite, spec.statistics_due(spec.known) is not False
    with jax.transfer_guard("allow"):
        if spec.may_keep or spec.arrays_due(spec.known) is not False:
            sent = map(reduce.to_send, spec.device_values, values)
            pending.values = [[Outgoing(array=array) for array in arrays] for arrays in sent]
        # The next step may donate the caller's arrays, so the queue holds copies on the device.
        given = pending.small_arrays() + pending.value_arrays()
        for each, copy in zip(given, sharding.copies([x.array for x in given]), strict=True):
            each.array = copy

        # One program can take only arrays that lie on the same devices.
        by_devices: dict[object, dict[int, jax.Array]] = {}
        for number, array in reduce.measured_arrays(spec, values).items():
            placement = getattr(array, "sharding", None)
            by_devices.setdefault(getattr(placement, "mesh", placement), {})[number] = array
        for arrays in by_devices.values():
            if checks and (flag := reduce.holds_nonfinite(spec, lanes, arrays)) is not False:
                pending.nonfinite.append(Outgoing(array=flag))
            if measures:
                words = Outgoing(array=reduce.words(spec, lanes, arrays))
                pending.statistics.append((words, reduce.WordDecoder.of(spec, arrays)))
    fetch.submit(OutputPlan(pendings=[pending], count=1, is_eager=True), take_arrays([pending]))
