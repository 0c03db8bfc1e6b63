"""Logs to logs: writes what is intact and selected as new event files."""
