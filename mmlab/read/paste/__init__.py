"""Reads pasted text: sorts it into parts, and follows its commands, manifests and scripts."""
