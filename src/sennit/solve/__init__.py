"""SciPy on the flat vector, and Hessians."""
