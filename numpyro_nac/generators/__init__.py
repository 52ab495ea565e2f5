"""Generators: their protocol, the families, and the edges between them. Start with ``protocol``."""
