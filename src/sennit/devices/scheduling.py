"""Giving each operation of a trace a device, and grouping the operations into stages."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import jax
from jax.extend.core import JaxprEqn, Literal, Var

Group = tuple[jax.Device, list[JaxprEqn]]

# Data counts as younger than anything that is computed from parameters alone.
_AGE_OF_DATA = 1000
_PRODUCTS = ("dot_general", "conv_general_dilated")


def schedule(operations: Sequence[JaxprEqn], places: dict[Var, jax.Device], parameters: Collection[Var]) -> list[Group]:
    """The stages of a trace, in an order in which they can run.

    Args:
        operations: The trace.
        places: The device of each input that was put on one.
        parameters: The inputs that should stay where they are.
    """
    operations = [part for operation in operations for part in _one_move_each(operation)]
    devices = _fill_gaps(operations, _follow_operands(operations, places, parameters))
    return _grouped(operations, devices)


def destination(operation: JaxprEqn) -> jax.Device | None:
    """The one device that an operation moves its operands to, or None."""
    if operation.primitive.name != "device_put":
        return None
    targets = [target for target in operation.params["devices"] if target is not None]
    devices = {device for target in targets for device in getattr(target, "device_set", [target])}
    if len(devices) != 1:
        return None
    (device,) = devices
    return device if isinstance(device, jax.Device) else None


def moved_values(operations: Sequence[JaxprEqn]) -> set[Var]:
    """What the trace moves to a named device, and whatever it computes from that in the same shape."""
    moved: set[Var] = set()
    for operation in (part for whole in operations for part in _one_move_each(whole)):
        shapes = [getattr(var.aval, "shape", None) for var in operands(operation) if var in moved]
        is_move = destination(operation) is not None
        moved.update(var for var in operation.outvars if is_move or getattr(var.aval, "shape", ()) in shapes)
    return moved


def operands(operation: JaxprEqn) -> list[Var]:
    return [var for var in operation.invars if not isinstance(var, Literal)]


def _one_move_each(operation: JaxprEqn) -> list[JaxprEqn]:
    if operation.primitive.name != "device_put":
        return [operation]
    moves = []
    for index, (source, target) in enumerate(zip(operation.invars, operation.outvars)):
        params = {name: values[index : index + 1] for name, values in operation.params.items()}
        moves.append(operation.replace(invars=[source], outvars=[target], params=params))
    return moves


def _follow_operands(
    operations: Sequence[JaxprEqn], given: dict[Var, jax.Device], parameters: Collection[Var]
) -> list[jax.Device | None]:
    """A device for each operation that depends on something placed. It decides speed and memory, never the result.

    An operation follows its oldest placed operand. Forwards that is a parameter rather than an activation, and
    backwards a saved activation rather than a cotangent. Scalars are cheap to move, so they lead only each other.
    """
    places = dict(given)
    ages: dict[Var, int] = defaultdict(lambda: _AGE_OF_DATA, dict.fromkeys(parameters, 0))

    def rank(var: Var) -> tuple[bool, int]:
        is_scalar = not getattr(var.aval, "shape", ())
        return is_scalar, ages[var]

    devices = []
    for operation in operations:
        inputs = operands(operation)
        placed = [var for var in inputs if var in places]
        is_product = operation.primitive.name in _PRODUCTS
        if is_product:  # Where nothing tells them apart, the weight is the second factor.
            placed.reverse()
        device = destination(operation)
        if device is None and placed:
            device = places[min(placed, key=rank)]
        devices.append(device)
        # Rearranging one array, as a view does, leaves it as old as it was.
        age = max((ages[var] for var in inputs), default=0) + (len(inputs) > 1)
        ages.update(dict.fromkeys(operation.outvars, age))
        if device is not None:
            places.update(dict.fromkeys(operation.outvars, device))
            if is_product:  # A layer's input has come to the layer, and the weight's gradient is computed there too.
                places.update({var: device for var in inputs if ages[var] >= _AGE_OF_DATA})
    return devices


def _fill_gaps(operations: Sequence[JaxprEqn], devices: list[jax.Device | None]) -> list[jax.Device]:
    """What depends on nothing placed is computed where it is needed, or by default if it is about to be moved."""
    default = jax.local_devices()[0]
    wanted: dict[Var, jax.Device] = {}
    filled = []
    for operation, device in zip(reversed(operations), reversed(devices)):
        if device is None:
            device = next((wanted[var] for var in operation.outvars if var in wanted), default)
        filled.append(device)
        wanted.update(dict.fromkeys(operands(operation), default if destination(operation) else device))
    return filled[::-1]


def _grouped(operations: Sequence[JaxprEqn], devices: list[jax.Device]) -> list[Group]:
    """Group operations by their device and by the number of transfers that they must wait for."""
    made_in: dict[Var, tuple[int, jax.Device]] = {}
    groups: dict[tuple[int, jax.Device], list[JaxprEqn]] = defaultdict(list)
    for operation, device in zip(operations, devices):
        sources = [made_in[var] for var in operands(operation) if var in made_in]
        transfers = max((count + (source is not device) for count, source in sources), default=0)
        made_in.update(dict.fromkeys(operation.outvars, (transfers, device)))
        if destination(operation):  # The transfer into the stage has done the move.
            nowhere = (None,) * len(operation.invars)
            operation = operation.replace(params={**operation.params, "devices": nowhere, "srcs": nowhere})
        groups[transfers, device].append(operation)
    in_order = sorted(groups, key=lambda group: group[0])
    return [(device, groups[transfers, device]) for transfers, device in in_order]
