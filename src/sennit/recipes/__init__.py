"""All that the command line knows about each `--model`."""
