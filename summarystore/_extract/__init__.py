"""Turns a log into ordinary files."""
