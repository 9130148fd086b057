"""What can be tuned: the kernel families, their legal configs, and named sets of problems."""
