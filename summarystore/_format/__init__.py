"""The file format: records to bytes, and back. docs/format.md is its specification.

`records` says what can be in a file. To write, `encoder` numbers the records, `events` lays each
out as an `Event` message and `framing` adds the checksums. Meanwhile `tables` collects a row for
each record, which `index` stores at the end of the file. To read, `index.find` gives those tables
back, or a scan fills them again from `events.decode`.

Nothing here touches storage, and everything that parses treats its input as untrusted.
"""
