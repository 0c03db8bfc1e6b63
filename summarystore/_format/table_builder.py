"""TEMPORARY: use tables.TableBuilder."""

from typing import Any

from summarystore._format import headers, records, tables


class TableBuilder(tables.TableBuilder):
    def series(self, *fields: Any) -> int:
        return super().series(headers.Series(*fields) if fields[1:] else fields[0])

    def context(self, context: Any) -> int:
        return super().context(tables.Context(job=context) if type(context) is str else context)

    def add_scalars(self, offset: int, sizes: Any, seq: int, batch: Any) -> None:
        self.add(batch[0], offset=offset, size=sizes[0], seq=seq)

    def describe(self, array: Any) -> Any:
        return array

    def add_chunk(self, place: Any, array: Any, box: Any, _: Any, data: Any) -> None:
        self.add_block(place, records.Chunk(array=array, box=box, data=data))

    def add_block(self, place: Any, block: Any) -> None:
        self.add(block, offset=place[0], size=place[1], seq=place[2])


def spell(_: Any) -> None:
    return None
