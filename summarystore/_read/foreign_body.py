"""TEMPORARY: use file_index.foreign_body."""

import collections

ValueRef = collections.namedtuple("ValueRef", "file offset share slot line")
