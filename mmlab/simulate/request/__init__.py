"""Checks a request before its prompt is built: its URL, headers, fields, tools and media."""
