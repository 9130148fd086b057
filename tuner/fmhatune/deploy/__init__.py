"""Tables to deploy: choosing their configs, writing them, and reading them again."""
