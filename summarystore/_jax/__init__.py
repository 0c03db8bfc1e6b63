"""Brings the JAX arrays of a write to the host, and puts the write in its writer's queue.

Under a trace, `primitive` stages a write as one JAX primitive, with a rule for each transformation.
Its arrays then leave the device in one of two ways:

- As outputs of the program. `jit` has `rewrite` turn each staged write into a `Pending`, with what
  `steps` knows of its step. `pending` queues those and fetches what was due. An eager write is a
  `Pending` too.
- By a call from the compiled code to the host, which `callback` places. This serves `jax.jit`.

Both end in `unbatch`, which undoes `vmap` and sharding, and makes a `Write` for the queue.

The other modules serve those. `detached` parts a write into its arrays and a static rest, and
`control_flow` keeps writes true where JAX rewrites a branch or a loop. `reduce` computes statistics
on the device, `sharding` knows which device holds what, `order` numbers the writes, `jaxprs`
evaluates a jaxpr anew, and `compat` has all that relies on the inside of JAX.

`explain` stands apart from the write path. It finds the operation that made a NaN, with `origins`
to follow each NaN through a jaxpr and `sites` to name the user's line.

Nearly every module imports jax, so import them only once a JAX value or trace has turned up.
"""
