"""Attention kernel generators, one family for each GPU architecture."""
