"""Splits an event file into its intact records, and finds where they go on after damage.

`scan` is the entry and explains the method. It rests on `frames`, which tests checksums and
searches for headers, and on `evidence`, which reads bytes that no checksum vouches for.
"""
