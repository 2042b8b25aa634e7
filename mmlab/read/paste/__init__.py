"""Reads pasted text: sorts it into parts, and follows its commands, manifests and scripts.

Patterns are kept as text, which `re` compiles on first use: one paste needs few of them.
"""
