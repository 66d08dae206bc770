"""In-place writes to arrays, which leave an array's identity as it was. The shim reports them here."""

intact: dict[int, set[int]] = {}
"""The ids of the arrays behind each guard, by the guard's id, until one of them is written."""


def written(array: object) -> None:
    for key, ids in list(intact.items()) if intact else ():
        if id(array) in ids:
            intact.pop(key, None)
