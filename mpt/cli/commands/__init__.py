"""A module for each command, with a function `add_to(app)`. None imports torch until its command runs."""
