"""Users' files in, rows or images out. Each format has one reader, and `register_reader` adds another."""

from sennit.data.errors import DataError
from sennit.data.formats import register_reader
from sennit.data.images import Images
from sennit.data.opening import open_data
from sennit.data.rows import Rows
from sennit.data.sources import ImageSource, RowSource

__all__ = ["DataError", "ImageSource", "Images", "RowSource", "Rows", "open_data", "register_reader"]
