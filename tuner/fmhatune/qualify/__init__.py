"""`tune qualify`: everything worth learning on a new card, most valuable first, within a time limit."""
