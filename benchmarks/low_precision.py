"""Time the fused gated activations against the bandwidth of a copy."""

from functools import partial

import gpu_timer
import mlx.core as mx
from kernels import ceilings

import backend_cuda
from backend_cuda.ops.gated_mxfp8 import ACTIVATIONS

SHAPE = (8192, 14336)


def main() -> None:
    backend_cuda.activate()
    bandwidth, _ = ceilings()
    print(f"{mx.device_info()['device_name']}, MLX {mx.__version__}: {bandwidth / 1e6:.2f} TB/s. bfloat16, {SHAPE}:")
    arrays = [mx.random.normal(SHAPE).astype(mx.bfloat16) for _ in range(3)]
    mx.eval(arrays)
    for activation in ACTIVATIONS:
        for op, inputs in ((backend_cuda.gated_mxfp8, 2), (backend_cuda.gated_mxfp8_vjp, 3)):
            microseconds = gpu_timer.time_mlx([partial(op, *arrays[:inputs], activation)] * 4)
            moved = arrays[0].size * (2 * inputs + (inputs - 1) * (1 + 1 / 32))
            share = moved / microseconds / bandwidth
            print(f"{op.__name__:16} {activation:15} {microseconds:6.0f} us  {share:.0%} of copy bandwidth", flush=True)


if __name__ == "__main__":
    main()
