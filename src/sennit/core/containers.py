"""How each kind of container opens into labelled children and closes again."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import jax
from jax.tree_util import DictKey, GetAttrKey


class Record:
    """The side of `Module` that the traversal sees."""

    __slots__ = ()
    # A field of a mere wrapper that paths leave out.
    _unlabelled: ClassVar[str | None] = None
    # The field, if any, that holds a stream of random numbers.
    _random_field: ClassVar[str | None] = None
    # What files call each field that has been renamed since they first held it.
    _stored_as: ClassVar[dict[str, str]] = {}

    def _fields(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        raise NotImplementedError

    @classmethod
    def _from_flat(cls, flat: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def _from_leaves(cls, layout: Any, leaves: Any) -> Self:
        raise NotImplementedError

    def _flat(self) -> Any:
        raise NotImplementedError

    def _holds_arrays(self) -> bool:
        raise NotImplementedError


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A module's lists and dicts cannot change once it is built. Use sn.replace to get a changed model.")


class FrozenList(list):
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict):
    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


jax.tree_util.register_pytree_node(FrozenList, lambda items: (items, None), lambda _, items: FrozenList(items))
jax.tree_util.register_pytree_node(
    FrozenDict, lambda items: (items.values(), tuple(items)), lambda keys, items: FrozenDict(zip(keys, items))
)

_LISTS = (list, FrozenList)
_DICTS = (dict, FrozenDict)
_DICTS_IN_MODULES = (*_DICTS, OrderedDict, defaultdict)


class Kind(NamedTuple):
    """A container without its contents.

    `keys` are in flat order. `detail` is a class, a dict's keys in order of insertion, or a JAX treedef.
    """

    tag: str
    detail: Any = None
    keys: tuple[Any, ...] = ()

    @property
    def is_nnx_variable(self) -> bool:
        return self.tag == "pytree" and is_nnx(self.detail.node_data()[0], "Variable")


def is_nnx(cls: type, base: str) -> bool:
    """Whether `cls` derives from the class of Flax NNX with that name. Without an import of NNX, nothing does."""
    return issubclass(cls, getattr(sys.modules.get("flax.nnx"), base, ()))


def open_container(value: Any, in_module: bool) -> tuple[Kind, tuple[str, ...], Sequence[Any]] | None:
    """The kind, the path labels and the children of `value`, or None if it is no container."""
    opened = _kind_and_children(value, in_module)
    if opened is None:
        return None
    kind, children = opened
    return kind, labels_of(kind), children


def _kind_and_children(value: Any, in_module: bool) -> tuple[Kind, Sequence[Any]] | None:
    cls = type(value)
    if isinstance(value, Record):
        fields = value._fields()
        return Kind("module", cls, tuple(fields)), list(fields.values())
    if cls is tuple:
        return Kind("tuple", None, tuple(range(len(value)))), value
    if cls in _LISTS:
        return Kind("list", None, tuple(range(len(value)))), value
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Kind("namedtuple", cls, cls._fields), value
    if cls in _DICTS or (in_module and cls in _DICTS_IN_MODULES):
        keys = tuple(sorted(value, key=lambda key: (isinstance(key, str), key)))
        return Kind("dict", tuple(value), keys), [value[key] for key in keys]
    if value is None or jax.tree_util.all_leaves([value]):
        return None
    # Any other pytree is opened one level deep.
    only_the_root = iter([False])
    pairs, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda _: next(only_the_root, True))
    keys = tuple(_plain_key(path[0], index) for index, (path, _) in enumerate(pairs))
    return Kind("pytree", treedef, keys), [child for _, child in pairs]


def close_container(kind: Kind, children: list[Any], in_module: bool) -> Any:
    match kind.tag:
        case "module":
            return kind.detail._from_fields(dict(zip(kind.keys, children)))
        case "tuple":
            return tuple(children)
        case "list":
            return FrozenList(children) if in_module else children
        case "namedtuple":
            return kind.detail._make(children)
        case "dict":
            by_key = dict(zip(kind.keys, children))
            in_order = {key: by_key[key] for key in kind.detail}
            return FrozenDict(in_order) if in_module else in_order
    return kind.detail.unflatten(children)


def labels_of(kind: Kind) -> tuple[str, ...]:
    if kind.tag == "module" and kind.detail._unlabelled:
        return tuple("" if key == kind.detail._unlabelled else f".{key}" for key in kind.keys)
    return tuple(map(_label, kind.keys))


def _label(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def frozen(value: Any) -> Any:
    """`value` with read-only copies in place of its lists and dicts."""
    cls = type(value)
    if cls in _LISTS:
        return FrozenList(map(frozen, value))
    if cls in _DICTS_IN_MODULES:
        return FrozenDict((key, frozen(item)) for key, item in value.items())
    if isinstance(value, tuple) and hasattr(cls, "_make"):
        return cls._make(map(frozen, value))
    return tuple(map(frozen, value)) if cls is tuple else value


def _plain_key(key: Any, index: int) -> Any:
    if isinstance(key, GetAttrKey):
        return key.name
    return key.key if isinstance(key, DictKey) else index
