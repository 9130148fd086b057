"""Views of a database, and their three fronts: a notebook, one HTML file and a live service."""
