"""TEMPORARY: use codecs.encode_npy and codecs.stream_npy."""

from summarystore._format import codecs

encode, stream = codecs.encode_npy, codecs.stream_npy
