"""Lets a notebook run anywhere: its set-up cell, and the copy of mmlab that it can carry."""
