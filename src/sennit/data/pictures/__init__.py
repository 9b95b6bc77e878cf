"""Picture files. `loading` gives their stored values, and `saving` stores new ones in the same way."""
