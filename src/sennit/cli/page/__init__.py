"""The page that `sennit features` writes."""
