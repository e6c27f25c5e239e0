"""One module a subcommand. Each has a function of the same name, and `option_groups()`."""
