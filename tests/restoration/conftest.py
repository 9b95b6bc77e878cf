import numpy as np
import pytest
import skimage.data


@pytest.fixture(scope="session")
def grey():
    return np.float64(skimage.data.camera()[120:216, 200:296])


@pytest.fixture(scope="session")
def color():
    return np.float64(skimage.data.astronaut()[80:144, 180:260])
