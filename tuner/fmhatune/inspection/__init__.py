"""What `tune inspect` shows: the layouts of the Blackwell kernel, as the DSL gives them."""
