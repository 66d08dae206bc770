"""The weak dictionary for arrays."""

import mlx.core as mx

from backend_cuda.runtime.identity import WeakIdentityMap


def test_an_entry_belongs_to_one_array_and_goes_with_it():
    table, array, equal = WeakIdentityMap(), mx.array(1), mx.array(1)
    table[array] = "first"
    table[array] = "second"
    assert table.get(array) == "second" and equal not in table
    del array
    assert not table
