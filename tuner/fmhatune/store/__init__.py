"""The database of results, and the files made from it."""
