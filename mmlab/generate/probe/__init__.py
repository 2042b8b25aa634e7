"""Asks a running server what state it is in."""
