"""Kernel code that every architecture shares.

The words used here and in the architectures' packages:

- A *work tile* is the query rows of one head that a CTA, or a pair of CTAs, computes in one pass over the keys.
  A *work index* counts the work tiles of one CTA.
- A *KV tile* is `tile_n` keys and their values. A *step* handles one KV tile, and steps are counted over a CTA's life.
- The *QK GEMM* gives the scores S, the softmax *exponentiates* them into P, and the *PV GEMM* accumulates O.
- A *pipeline* is a ring of buffers, its *stages*, with a full and an empty mbarrier for each.
- A *packed batch* has sequences of different lengths laid end to end.
"""
