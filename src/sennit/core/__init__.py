"""Parameters, modules, the one traversal and all that is built on it. Knows no layer."""
