"""Opening the fixtures' pickles under any SciPy."""

import pickle
from types import SimpleNamespace


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        # A `Minimum` holds SciPy's own result, and newer releases of SciPy cannot open this part of an older one.
        return SimpleNamespace if name == "LbfgsInvHessProduct" else super().find_class(module, name)


def unpickle(path):
    with path.open("rb") as file:
        return _Unpickler(file).load()
