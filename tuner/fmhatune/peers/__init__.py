"""Other people's attention kernels, to be timed beside ours."""
