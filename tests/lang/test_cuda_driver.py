"""Which drivers and GPUs are taken, and what is done to their contexts."""

import pytest

import pullback as pb
import table
from cases import CASES
from foreign import compiling_device
from processes import run_python
from pullback.backends.cuda.compiler import _compile, nvrtc_version, supported_capabilities
from pullback.errors import DeviceError

pytest.importorskip("cuda.bindings")


def with_driver(version, capabilities, code):
    """What `code` prints, on one line."""
    start = f"""
        import pullback as pb, fake_driver
        from pullback.backends import registry
        from pullback.functional import runtime
        runtime.BACKENDS = ("cuda",)
        driver = fake_driver.FakeDriver({version}, {capabilities})
    """
    return " ".join(run_python(start.rstrip() + code))


REFUSALS = """
        print(pb.devices())
        for info in pb.device_info():
            try:
                pb.empty(1, device=info.name)
            except pb.PullbackError as error:
                assert str(error) == info.problem
                print(f"{info.name}: {error}")
"""


def test_a_driver_of_an_earlier_generation_is_refused_with_what_to_install():
    needed, _ = nvrtc_version()
    said = with_driver(needed * 1000 - 920, [(9, 0)], REFUSALS)
    assert said.startswith(
        f"[] cuda: CUDA is unavailable: the NVIDIA driver is for CUDA {needed - 1}.8"
    )
    assert {13: "580 or newer; or, in a clone", 12: "525 or newer"}[needed] in said
    assert ("'.[cuda12]'" in said) == (needed == 13)


@pytest.mark.parametrize("later", [0, 1000], ids=["first", "next-generation"])
def test_a_driver_is_taken_from_the_first_of_the_compilers_generation_on(later):
    assert with_driver(nvrtc_version()[0] * 1000 + later, [(9, 0)], REFUSALS) == "['cuda']"


def test_a_gpu_that_the_compiler_does_not_know_is_refused_and_the_others_are_not():
    said = with_driver(13000, [(3, 5), (8, 6), (99, 0), (6, 1)], REFUSALS)
    knows_pascal = (6, 1) in supported_capabilities()
    assert said.startswith("['cuda:1', 'cuda:3']" if knows_pascal else "['cuda:1']")
    assert "cuda: Model0 has compute capability 3.5" in said
    assert "It needs a GPU of 5.0 or more" in said
    assert "cuda:2: Model2 has compute capability 99.0" in said
    assert "pip install --upgrade nvidia-cuda-nvrtc" in said
    assert ("It needs 7.5 or more. For this GPU" in said and "cuda12" in said) != knows_pascal


def test_listing_devices_opens_none():
    code = """
        runtime.BACKENDS = registry.BACKENDS
        print(*[info.model for info in pb.device_info() if info.backend == "cuda"])
        pb.devices(), pb.synchronize()
        print(driver.created, registry.opened_devices())
    """
    assert with_driver(13000, [(9, 0)] * 2, code) == "Model0 Model1 [] []"


def test_using_a_gpu_leaves_other_libraries_on_the_device_where_they_were():
    """To them no context means the first GPU. Only that one may fail a launch, and try again."""
    code = """
        def use(name):
            driver.launches.clear()
            pb.ones(4, device=name), pb.synchronize()
            print(name, *driver.launches, driver.created, driver.stack)
        use("cuda:1"), use("cuda"), use("cuda:1")
        driver.cuCtxSetCurrent(2)
        use("cuda"), use("cuda:1")
    """
    assert with_driver(13000, [(9, 0)] * 2, code).split("cuda")[1:] == [
        ":1 ran-on-1 [1] [] ",
        " ran-on-0 [1, 0] [1] ",
        ":1 ran-on-1 [1, 0] [1] ",
        " failed-on-0 ran-on-0 [1, 0] [2] ",
        ":1 ran-on-1 [1, 0] [2]",
    ]


def test_a_later_gpu_is_timed_in_its_own_context():
    """The fake's events are a millisecond apart."""
    code = """
        print(registry.get_device("cuda:1").timed(list)(), driver.stack)
    """
    assert with_driver(13000, [(9, 0)] * 2, code) == "0.001 []"


def test_a_kernel_that_does_not_compile_gives_the_compilers_words():
    with pytest.raises(DeviceError, match=r'(?s)for sm_80.*"unknown" is undefined'):
        _compile("__device__ int f() { return unknown; }", "sm_80")


@pytest.mark.parametrize("name", ["conv-dense", "conv-depthwise", "grid_sample-volume", "softmax"])
@pytest.mark.parametrize("end", [0, -1], ids=["oldest", "newest"])
def test_kernels_compile_for_the_ends_of_the_range_of_gpus(end, name):
    (row,) = (row for row in CASES if row.name == name)
    device = compiling_device("sm_{}{}".format(*supported_capabilities()[end]))
    assert table.run(row, row.dtypes[-1], device, higher=False).values


on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@on_cuda
def test_listing_real_gpus_creates_no_context(device):
    code = """
        import pullback as pb
        from cuda.bindings import driver as cu
        count = sum(info.backend == "cuda" for info in pb.device_info())
        active = lambda: [cu.cuDevicePrimaryCtxGetState(index)[2] for index in range(count)]
        print(sum(active()))
        pb.ones(1, device="cuda")
        print(sum(active()))
    """
    assert run_python(code) == ["0", "1"]


@on_cuda
def test_a_later_real_gpu_works_and_leaves_no_context_current(device):
    """With only one GPU, the first is made to act as a later one."""
    name = [name for name in pb.devices() if name.startswith("cuda")][-1]
    code = f"""
        import gc, pullback as pb
        from cuda.bindings import driver as cu
        from pullback.backends import get_device
        device = get_device({name!r})
        device.index = device.index or 1
        x = pb.arange(1000, dtype=pb.float32, device={name!r}, requires_grad=True)
        step = pb.jit(lambda x: pb.grad((x[pb.arange(4, device=x.device)] ** 2).sum(), x)[0].sum())
        with pb.profile(quiet=True):
            print((x * 2).sum().item(), step(x).item())
        print(*[step(x).item() for _ in range(3)])
        del step, x
        gc.collect(), pb.synchronize()
        print(int(cu.cuCtxGetCurrent()[1]))
    """
    assert run_python(code) == ["999000.0", *["12.0"] * 4, "0"]
