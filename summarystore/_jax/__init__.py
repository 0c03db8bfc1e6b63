"""Brings the JAX arrays of a write to the host, and puts the write in its writer's queue.

Under a trace, `primitive` stages a write as one JAX primitive, with a rule for each transformation.
From there, or from an eager write, its arrays take one of three ways:

    summarystore.jit   jit (or collect) → rewrite → fetch → unbatch
    jax.jit            callback → receive → unbatch
    no trace           eager → fetch → unbatch

`rewrite` makes the arrays outputs of the program, and `fetch` brings those that were due to the
host, on a thread of the queue's. `callback` has the compiled code call `receive` on the host
instead. `unbatch` undoes `vmap` and sharding, and gives the `Write`s that the queue then holds.

The other modules serve those. `detached` and `pending` have the types of a write before and after
`rewrite`. `steps` follows a step to its source, and `control_flow` keeps writes true where JAX
rewrites a branch or a loop. `reduce` computes statistics on the device, `sharding` knows which
device holds what, and `hosts` gives the names on which hosts agree. `jaxprs` evaluates a jaxpr
anew, and `compat` has all that relies on the inside of JAX.

`explain` stands apart from the write path. It finds the operation that made a NaN, with `causes`
to follow each NaN through a jaxpr and `sites` to name the user's line.

Nearly every module imports jax, so import them only once a JAX value or trace has turned up.
"""
