"""Requests that only read. Each is checked whole, and then run under the shared lock."""
