"""One reader a format. `sennit.data.formats` says which extensions each one opens."""
