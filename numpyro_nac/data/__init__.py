"""Prepare data for a fit: read tables, rank the columns, and learn a tree from them."""
