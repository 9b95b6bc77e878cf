"""The one place that tells matrices from images."""

from sennit.data.images import Images
from sennit.data.rows import Rows
from sennit.unsup.fit.datasets import Sampler
from sennit.unsup.fit.patches import PatchSampler
from sennit.unsup.fit.rows import RowSampler


def sampler_for(data: Rows | Images) -> Sampler:
    """The sampler for this kind of data."""
    return RowSampler(data) if isinstance(data, Rows) else PatchSampler(data)
