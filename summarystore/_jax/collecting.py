"""`collect`, and the pytree in which a function's writes leave it."""

import dataclasses
import functools
import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from summarystore._errors import SummaryStoreError, warn
from summarystore._jax import jaxprs, measures, origins, shards
from summarystore._jax.arrays import is_tracer, tracing
from summarystore._jax.fetching import Plan
from summarystore._jax.outputs import Axis, Carried, Output
from summarystore._jax.rewriting import Scope

_SCHEDULE = ("step", "stats_every", "when", "writer", "taken")


def collect(function: Callable[..., Any]) -> Callable[..., tuple[Any, "Pending"]]:
    """A function that returns `(result, pending)`, and makes no write until `pending.store()`.

    It is for `nnx.jit`, `eqx.filter_jit`, `pmap` and `jax.export`. Put it directly inside those,
    and outside `grad`.
    """

    @functools.wraps(function, updated=())
    def collected(*args: Any, **kwargs: Any) -> tuple[Any, Pending]:
        found: list[Pending] = []

        def run(call: Callable[[], Any]) -> Any:
            jaxpr, rebuild = jaxprs.trace(call)
            results, pending = evaluate(jaxpr, {}, {}, 0)
            found.append(pending)
            return rebuild(results)

        if "flax.nnx" in sys.modules:
            from summarystore._capture import nnx

            result = nnx.with_state(run, lambda a: function(*a[0], **a[1]), (args, kwargs))
        else:
            result = run(lambda: function(*args, **kwargs))
        if not tracing():  # They may be the caller's own arrays, which it is free to donate.
            found[0].arrays = shards.copies(found[0].arrays)
        return result, found[0]

    return collected


@dataclasses.dataclass(frozen=True, eq=False)
class _Form:
    """What a `Pending` is beside its arrays."""

    plan: Plan
    #: The first array's number of axes, and the manual mesh axes, where the writes were collected.
    ndim: int
    manual: tuple[Axis, ...]


@jax.tree_util.register_pytree_node_class
class Pending:
    """The writes that one call of a function has made, as a pytree of arrays."""

    def __init__(self, form: _Form | None, arrays: Sequence[Any]) -> None:
        self._form, self.arrays = form, list(arrays)

    def store(self) -> None:
        """Hands the writes to their writers, without waiting for the device. Call it once."""
        if any(map(is_tracer, self.arrays)):
            raise TypeError("store() is for the host. Return `pending` from the traced function.")
        self.submit(())

    def submit(self, hosted: Sequence[Any]) -> None:
        if (form := self._form) is None:
            return
        plan, arrays = form.plan, self.arrays
        with jax.transfer_guard("allow"):
            if not isinstance(arrays[0], jax.Array):
                arrays = [jnp.asarray(array) for array in arrays]
            if arrays[0].ndim > form.ndim or form.manual:
                plan, arrays = _under_outer_axes(form, arrays)
            plan.submit([*arrays, *reversed(hosted)])

    def tree_flatten(self) -> tuple[list[Any], _Form | None]:
        return self.arrays, self._form

    @classmethod
    def tree_unflatten(cls, form: _Form | None, arrays: Sequence[Any]) -> "Pending":
        return cls(form, arrays)

    def __repr__(self) -> str:
        return f"<summarystore pending writes in {len(self.arrays)} array(s)>"


def evaluate(
    jaxpr: Any, known: origins.Origins, hosted: Mapping[Hashable, int], level: int
) -> tuple[list[Any], Pending]:
    """The results of a jaxpr without arguments, and its writes.

    `hosted` says where each argument that the host knows will be among those given to `submit`.
    """
    scope = Scope({at: Carried(None, (), -1 - number) for at, number in hosted.items()}, level)
    results = scope.evaluate(jaxpr, known)
    if not scope.outputs:
        return results, Pending(None, [])
    _warn_of_reserve(scope.outputs)
    outputs = scope.outputs if scope.marks else _with_joined_statistics(scope.outputs)
    if all(each.array is None for output in outputs for each in output.carried()):
        # Some array must tell when the program has run, and on which hosts.
        outputs[0].signals.append(("taken", Carried(jnp.asarray(True))))
    plan, arrays = Plan.of(outputs, scope.count, scope.marks)
    mesh = jax.sharding.get_abstract_mesh()
    manual = tuple(Axis(mesh.shape[name], name) for name in mesh.manual_axes)
    return results, Pending(_Form(plan, arrays[0].ndim, manual), arrays)


def _warn_of_reserve(outputs: Sequence[Output]) -> None:
    reserved = [output for output in outputs if output.is_reserved]
    arrays = {id(c): c.array for o in reserved for c in itertools.chain(*o.values or ())}
    size_bytes = sum(a.size * a.dtype.itemsize for a in arrays.values()) // jax.process_count()
    site = reserved[0].site if reserved else None
    if site and size_bytes > (limit := site.receiver.queue_bytes(site.fixed.get("writer"))):
        warn(
            f"Every step reserves {size_bytes:,} bytes for writes such as "
            f"{site.receiver.tags[0]!r}, since only the device knows if they are due. That is over "
            f"max_queue_bytes ({limit:,}), so steps will wait for each other. Pass the step as a "
            "Python int, and watch with stats_every in place of on_nonfinite or `when`."
        )


def _with_joined_statistics(outputs: Sequence[Output]) -> list[Output]:
    """Moves the statistics of writes that are due together into one array."""
    groups: dict[Any, list[Output]] = {}
    for output in outputs:
        site, signals = output.site, [pair for pair in output.signals if pair[0] in _SCHEDULE]
        is_plain = not (
            output.lanes or site.manual or site.measured or any(c.axes for _, c in signals)
        )
        if output.statistics and is_plain and all(name in site.fixed for name in site.at or ()):
            fixed = *map(site.fixed.get, _SCHEDULE), site.receiver.wall_time, site.at is None
            groups.setdefault((*signals, *fixed, output.statistics[0][0].array.dtype), []).append(
                output
            )
    joined = [_joined(group) for group in groups.values()]
    return joined + [
        output for output in outputs if output.is_measured or output.values is not None
    ]


def _joined(group: Sequence[Output]) -> Output:
    rows, words = [], []
    for output in group:
        site, ((carried, decoder),) = output.site, output.statistics
        given = None if site.at is None else tuple(site.fixed[name] for name in site.at)
        for at in np.ndindex(*[axis.length for axis in output.axes]):
            position, offset = at if given is None else given, output.offset_at(at)
            rows += [row._replace(at=position, offset=offset) for row in decoder.rows]
        words.append(carried.array.reshape(-1, measures.WORDS))
        output.statistics, output.is_measured = [], False
    order = sorted(range(len(rows)), key=lambda number: rows[number].offset)
    site, signals = group[0].site, [pair for pair in group[0].signals if pair[0] in _SCHEDULE]
    site = dataclasses.replace(
        site,
        fixed=site.fixed | {"every": 0, "on_nonfinite": False},
        at=site.at and (),
        ignores_inf=False,
        nonfinite=False,
    )
    decoder = measures.Decoder(tuple(rows[number] for number in order), np.array(order))
    return Output(site, (), signals, None, [(Carried(jnp.concatenate(words)), decoder)])


def _under_outer_axes(form: _Form, arrays: list[Any]) -> tuple[Plan, list[Any]]:
    """Takes the axes that `pmap` has added for devices, and any others for loops."""
    shape = arrays[0].shape[: arrays[0].ndim - form.ndim]
    loops = shape[: len(shape) - len(form.manual)]
    if len(shape) < len(form.manual):
        raise SummaryStoreError(
            "These writes were collected inside a shard_map, which has not stacked them by device. "
            "Put collect outside the shard_map."
        )
    if len(shape) == 1 and form.manual and shape[0] < form.manual[0].length:
        from jax.experimental import multihost_utils  # pmap gives each host its own rows.

        mesh = jax.sharding.Mesh(sorted(jax.devices(), key=lambda d: d.process_index), "all")
        arrays = multihost_utils.host_local_array_to_global_array(arrays, mesh, jax.P("all"))
    plan = form.plan
    axes = tuple(Axis(n, None, plan.count * math.prod(loops[i + 1 :])) for i, n in enumerate(loops))
    outputs, marks = (
        [o.under((*axes, *form.manual)) for o in each] for each in (plan.outputs, plan.marks)
    )
    return Plan(outputs, plan.count * math.prod(loops), marks), arrays


# An exported program can be serialised, but its writers and names stay in this process.
_exported: weakref.WeakValueDictionary[bytes, _Form] = weakref.WeakValueDictionary()


def _serialised(form: _Form | None) -> bytes:
    if form is None:
        return b""
    token = next((key for key, known in _exported.items() if known is form), os.urandom(16))
    _exported[token] = form
    return token


def _deserialised(token: bytes) -> _Form | None:
    if token and token not in _exported:
        warn("This program's writers stayed in the process that exported it, so it stores nothing.")
    return _exported.get(token)


jax.export.register_pytree_node_serialization(
    Pending,
    serialized_name="summarystore.Pending",
    serialize_auxdata=_serialised,
    deserialize_auxdata=_deserialised,
)
