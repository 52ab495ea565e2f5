"""Margins on the whole numbers."""
