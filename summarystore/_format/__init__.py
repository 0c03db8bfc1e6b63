"""Bytes to records to values, and back."""
