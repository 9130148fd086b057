"""Chooses variants, has them built, checked and timed, and keeps what comes of it."""
