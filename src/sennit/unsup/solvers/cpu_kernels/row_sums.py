"""The two products of sparse codes with a table of rows."""

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel


@inner_kernel
def add_weighted_rows(
    weights: np.ndarray,
    table: np.ndarray,
    sources: np.ndarray,
    heads: np.ndarray,
    links: np.ndarray,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Set each row of `out` to the sum of its entries' rows of `table`. No two threads write one row."""
    for target in range(first, last):
        total = out[target]
        for column in range(len(total)):
            total[column] = 0
        entry = heads[target]
        while entry >= 0:
            # Memory serves four rows at once little slower than one.
            a, row_a, entry = _take(weights, table, sources, links, entry, entry)
            b, row_b, entry = _take(weights, table, sources, links, entry, heads[target])
            c, row_c, entry = _take(weights, table, sources, links, entry, heads[target])
            d, row_d, entry = _take(weights, table, sources, links, entry, heads[target])
            for column in range(len(total)):
                total[column] += a * row_a[column] + b * row_b[column] + c * row_c[column] + d * row_d[column]


@inner_kernel
def _take(
    weights: np.ndarray, table: np.ndarray, sources: np.ndarray, links: np.ndarray, entry: int, spare: int
) -> tuple[np.float32, np.ndarray, int]:
    """An entry's weight and row, and the next entry. Past the last, the spare's row with a weight of zero."""
    if entry < 0:
        return np.float32(0), table[sources[spare]], entry
    return weights[entry], table[sources[entry]], links[entry]


@kernel
def link_entries(targets: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` targets its first entry, and for each entry the next with the same target; or -1."""
    heads, links = np.full(count, -1, np.int32), np.empty(len(targets), np.int32)
    for entry in range(len(targets) - 1, -1, -1):
        links[entry] = heads[targets[entry]]
        heads[targets[entry]] = entry
    return heads, links


@inner_kernel
def multiply_rows(
    left: np.ndarray,
    of_left: np.ndarray,
    right: np.ndarray,
    of_right: np.ndarray,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Set each entry of `out` to the inner product of one row of `left` and one of `right`."""
    for entry in range(first, last, 4):
        # Four at a time, as above. At the end, the last one is repeated.
        i, j, k, m = entry, min(entry + 1, last - 1), min(entry + 2, last - 1), min(entry + 3, last - 1)
        left_i, left_j, left_k, left_m = left[of_left[i]], left[of_left[j]], left[of_left[k]], left[of_left[m]]
        right_i, right_j, right_k = right[of_right[i]], right[of_right[j]], right[of_right[k]]
        right_m = right[of_right[m]]
        sum_i = sum_j = sum_k = sum_m = np.float32(0)
        for column in range(left.shape[1]):
            sum_i += left_i[column] * right_i[column]
            sum_j += left_j[column] * right_j[column]
            sum_k += left_k[column] * right_k[column]
            sum_m += left_m[column] * right_m[column]
        out[i], out[j], out[k], out[m] = sum_i, sum_j, sum_k, sum_m
