"""From the cells that a reader finds to a table: its header, its numbers, its summary rows and its features."""
