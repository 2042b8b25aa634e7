"""Attachments for a public bug report."""
