"""The write path: from a call of `Writer.write` to durable records.

Read the modules in the order in which a write goes through them:

- `writer` is the public class. It chooses the way that a call takes.
- `check` checks the call, and makes a `WriteSpec` of it.
- `host` queues it if it is all on the host. With JAX arrays it goes through `_jax` instead.
- `queue` holds the writes, and runs the thread that stores them.
- `encode` turns a write into records.
- `log` appends the records to a series of event files.

`model` has the types that travel along that path, and says what is due. Beside it, `order` numbers
the writes, `budget` decides which bad steps are kept, `failures` keeps what the user has to be
told, and `shutdown` drains the queues when the process ends.
"""

from summarystore._write.writer import Writer

__all__ = ["Writer"]
