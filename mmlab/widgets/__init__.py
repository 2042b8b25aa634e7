"""Explorers: notebook controls that choose a call's arguments and show its result."""
