"""Changes of units for property tests: the data becomes `(x + offset) * scale`."""

from hypothesis import strategies as st

SCALES = st.sampled_from([1e6, 1e-6]) | st.floats(-6, 6).map(lambda exponent: 10**exponent)
OFFSETS = st.sampled_from([100.0, -3.0, 0.0])
