"""TEMPORARY: use codecs.encode_png and codecs.animate_png."""

from summarystore._format import codecs

encode, animate = codecs.encode_png, codecs.animate_png
