"""The write path: from a call of `Writer.write` to durable records.

Read the modules in the order in which a write goes through them:

- `writer` is the public class. It chooses the way that a call takes.
- `model` checks the call, says what is due, and defines what travels on.
- `queue` holds the writes, and runs the thread that stores them.
- `encode` turns a write into records.
- `log` appends the records to a series of event files.

Beside that path, `budget` decides which steps with a NaN are kept, `failures` keeps what the user
has to be told, and `shutdown` drains the queues when the process ends. A write that holds JAX
arrays makes a detour through `summarystore._jax` between `model` and `queue`.
"""

from summarystore._write.writer import Writer

__all__ = ["Writer"]
