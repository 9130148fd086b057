"""What the prefill generators of both architectures share: all but the main loop, which is the forward generator's.

After any append, a call makes three launches. The *planner* reads the lengths and decides how each sequence is split.
The attention kernel takes *work items* from two queues. The *combine* launch joins the splits.

- A sequence's *rows* are its queries times the heads of one KV group, token by token. A work tile is `tile_m` of them.
- A *work item* is one split of one work tile's keys.
- A sequence is *short* if it has at most `SHORT_ROWS` rows, as a decode has, and *long* otherwise. The speed of memory
  bounds the items of short sequences, and the tensor cores those of long ones. Each kind has its own queue.
"""
