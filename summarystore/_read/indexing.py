"""TEMPORARY: use file_index."""

from summarystore._read.file_index import FileIndex, check_between_chunks, check_file, index_files

checked, with_inherited_plugins = check_file, iter

__all__ = ["FileIndex", "check_between_chunks", "index_files"]
