"""The parts of the backward pass that every architecture shares: its workspace, and the small kernels around it.

A call is `prepare`, then an architecture's own kernels, then `finish`. Each launch after the first is a programmatic
dependent launch, so it waits with `griddepcontrol.wait` before it touches global memory. Beside the words of `device`:

- A *Q tile* is `tile_m` queries of one head, and their rows of dO. A sequence's Q tiles start at its first row.
- *Delta* is a row's dO . O, less the gradient of its LSE. It makes dS = P (dP - delta).
"""
