"""How numbers, types and elementwise ops are written in C++."""

import math
import struct

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS
from backend_cuda.runtime.launch import C_TYPES

_OPERATORS = {
    "add": "+", "subtract": "-", "divide": "/", "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=",
    "greater": ">", "greater_equal": ">=", "logical_and": "&&", "logical_or": "||", "bitwise_and": "&",
    "bitwise_or": "|", "bitwise_xor": "^", "left_shift": "<<", "right_shift": ">>",
}  # fmt: skip
_LIBRARY = ("cos", "erf", "exp", "expm1", "log", "log1p", "log2", "rsqrt", "sin", "sqrt", "tanh")
_MAPS = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"{name}f({{0}})" for name in _LIBRARY},
    **{name: f"{name}({{0}})" for name in ("sigmoid", "sign")},
    **{name: f"{name}({{0}}, {{1}})" for name in ("multiply", "logaddexp", "power")},
    "abs": "{0} < 0 ? -{0} : {0}",
    "arctan": "atanf({0})",
    "arctan2": "atan2f({0}, {1})",
    "floor_divide": "{1} ? {0} / {1} - ({0} % {1} != modulo({0}, {1})) : 0",
    "logical_not": "!{0}",
    "maximum": "Max{{}}({0}, {1})",
    "minimum": "Min{{}}({0}, {1})",
    "negative": "-{0}",
    "remainder": "modulo({0}, {1})",
    "square": "multiply({0}, {0})",
    "truncate_divide": "{1} ? {0} / {1} : 0",
    "where": "{0} ? {1} : {2}",
    **dict.fromkeys(("ceil", "floor", "round"), "{0}"),
}
_FLOAT_MAPS = {
    "abs": "fabsf({0})",
    "ceil": "ceilf({0})",
    "floor": "floorf({0})",
    "round": "rintf({0})",
}
_EXACT = ("abs", "maximum", "minimum", "negative", "where", "sign")


def register_type(dtype: mx.Dtype) -> str:
    """Return the type that holds a value in registers and in shared memory."""
    return "float" if dtype in FLOATS else C_TYPES[dtype]


def register_size(dtype: mx.Dtype) -> int:
    return 4 if dtype in FLOATS else dtype.size


def converted(text: str, dtype: mx.Dtype) -> str:
    """Round or truncate a value to ``dtype``."""
    rounding = {mx.bfloat16: "round_to_bf16({})", mx.float16: "float(f16(float({})))"}
    return rounding[dtype].format(text) if dtype in rounding else f"{register_type(dtype)}({text})"


def literal(value: float, dtype: mx.Dtype) -> str:
    if dtype in FLOATS:
        [bits] = struct.unpack("I", struct.pack("f", value))
        return f"__uint_as_float({bits:#x}u)"
    return f"{register_type(dtype)}({int(value) % 2**64}ull)"


def scalar(value: float, dtype: mx.Dtype) -> str:
    """Return a literal, rounded as MLX rounds it."""
    return literal(mx.array(value, dtype).item(), dtype)


def identity(kind: str, dtype: mx.Dtype) -> str:
    """Return the value that a reduction starts from."""
    if kind in ("sum", "prod"):
        return literal(kind == "prod", dtype)
    if dtype in FLOATS:
        return literal(math.inf if kind == "min" else -math.inf, dtype)
    return literal(getattr(mx.iinfo(dtype), "max" if kind == "min" else "min"), dtype)


def combine(kind: str) -> str:
    """Return the functor of a reduction."""
    return f"{kind.capitalize()}{{}}"


def elementwise(name: str, operands: list[str], dtype: mx.Dtype) -> str:
    if name == "divide" and dtype == mx.bfloat16:
        return converted("divide_bf16({}, {})".format(*operands), dtype)
    text = (_FLOAT_MAPS.get(name, _MAPS[name]) if dtype in FLOATS else _MAPS[name]).format(*operands)
    return text if name in _EXACT else converted(text, dtype)
