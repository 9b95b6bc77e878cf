"""The command line: arguments in, files and progress out."""
