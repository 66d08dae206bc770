"""What ordinary Mac scripts do around their kernels."""

import mlx.core as mx
from edge0_cuda_shims import for_metal
from metal.harness import run


def test_housekeeping_is_harmless(backend, tmp_path):
    assert not mx.metal.is_available()
    assert mx.set_wired_limit(2**30) == mx.metal.set_wired_limit(0) == 0
    mx.metal.start_capture(str(tmp_path / "trace.gputrace"))
    mx.metal.stop_capture()
    mx.metal.clear_cache()
    assert mx.metal.get_peak_memory() >= 0 and isinstance(mx.metal.device_info(), dict)


def test_metals_keys_are_added_only_for_a_gpu():
    assert for_metal._device_info(lambda: {"device_name": "a CPU"})() == {"device_name": "a CPU"}
    assert for_metal._device_info(lambda: {"total_memory": 5})()["max_recommended_working_set_size"] == 5


def test_device_info_describes_this_gpu(gpu):
    for info in (mx.device_info(), mx.metal.device_info()):
        assert info["memory_size"] == info["max_recommended_working_set_size"] == info["total_memory"] > 2**30
        assert info["architecture"].startswith("sm_")


def test_kernels_under_mx_compile_and_with_the_cpu_as_default_device(gpu):
    def double(x):
        source = "out[thread_position_in_grid.x] = x[thread_position_in_grid.x] * by;"
        return run(source, {"x": x, "by": 2}, {"out": (x.shape, x.dtype)}, x.shape, (32,))[0]

    compiled = mx.compile(double, shapeless=True)
    for size in (3, 70):
        assert compiled(mx.arange(size)).tolist() == list(range(0, 2 * size, 2))
    with mx.stream(mx.cpu):
        assert double(mx.arange(3)).tolist() == [0, 2, 4]
