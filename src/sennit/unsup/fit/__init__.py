"""All that the command line knows about each `--model`, and how it draws samples from the user's data."""
