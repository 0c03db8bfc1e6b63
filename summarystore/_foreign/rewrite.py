"""Edits other writers' events for `repair`, which copies some of their values to a new file.

TensorFlow 1 names a tag's plugin only with its first value. That one may be left out or lost, so
the first value that is copied is given the name again.
"""

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from summarystore._foreign.dialect import Dashboard, Plugin
from summarystore._format.framing import Buffer

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary


class Rewriter:
    """Edits the events of one new file.

    Args:
        plugins: The plugin of each tag whose later values may lack their metadata.
        renames: The new name of each tag that gets one.
    """

    def __init__(self, plugins: Mapping[str, Plugin], renames: Mapping[str, str]) -> None:
        self._plugins, self._renames = plugins, renames
        self._unnamed = set(plugins)

    def keep(
        self, payload: Buffer | None, event: "Event", offset: int, places: Container[int]
    ) -> Buffer | None:
        """Return the event with only the values whose position, plus `offset`, is in `places`.

        An event that needs no change keeps the bytes of `payload`, if there is one.
        """
        values = event.summary.value
        if not values:
            return (payload or event.SerializeToString()) if offset in places else None
        for position in reversed(range(len(values))):
            if offset + position not in places:
                del values[position]
                payload = None
        for value in values if self._unnamed or self._renames else ():
            is_first = value.tag in self._unnamed and value.HasField("tensor")
            if is_first:
                self._unnamed.remove(value.tag)
            # A mesh's name is in its metadata, so a value to be renamed needs that too.
            if (is_first or self._renames) and self._name_plugin(value):
                payload = None
            if self._renames and _rename(value, self._renames):
                payload = None
        return (payload or event.SerializeToString()) if values else None

    def alone(self, event: "Event", position: int) -> tuple[str, bytes]:
        """Return the new tag of one value, and an event of that value that fits into any file."""
        single = type(event)(wall_time=event.wall_time, step=event.step)
        single.summary.value.append(event.summary.value[position])
        (value,) = single.summary.value
        self._name_plugin(value)
        _rename(value, self._renames)
        return value.tag or value.node_name, single.SerializeToString()

    def _name_plugin(self, value: "Summary.Value") -> bool:
        data = value.metadata.plugin_data
        if data.plugin_name or value.tag not in self._plugins or not value.HasField("tensor"):
            return False
        data.plugin_name, data.content = self._plugins[value.tag]
        return True


def file_version(wall_time: float) -> bytes:
    """Return the event that a file starts with."""
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString()


def renamed_value(serialised: bytes, renames: Mapping[str, str]) -> bytes | None:
    """Return a `Summary.Value` under its new tag, if it has one."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    value = Summary.Value.FromString(serialised)
    return value.SerializeToString() if _rename(value, renames) else None


def _rename(value: "Summary.Value", renames: Mapping[str, str]) -> bool:
    """Give a value its new tag, and return whether it has one."""
    if value.metadata.plugin_data.plugin_name == Dashboard.MESH and _rename_mesh(value, renames):
        return True
    if (new := renames.get(value.tag or value.node_name)) is None:
        return False
    value.tag = new
    if value.metadata.display_name:  # The dashboards show it in place of the tag.
        value.metadata.display_name = ""
    return True


def _rename_mesh(value: "Summary.Value", renames: Mapping[str, str]) -> bool:
    from google.protobuf.message import DecodeError
    from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

    try:
        data = MeshPluginData.FromString(value.metadata.plugin_data.content)
    except DecodeError:
        return False
    if (new := renames.get(data.name)) is None:
        return False
    value.tag = new + value.tag.removeprefix(data.name)
    data.name = new
    value.metadata.plugin_data.content = data.SerializeToString()
    value.metadata.display_name = ""
    return True
