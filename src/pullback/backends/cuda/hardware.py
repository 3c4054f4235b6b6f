"""Whether the driver and each GPU can run what NVRTC makes. Asking creates no context."""

from pullback.backends.cuda.compiler import cuda_target, nvrtc_version, supported_capabilities
from pullback.backends.cuda.driver import check, cu
from pullback.errors import DeviceError
from pullback.lang import Target

_FIRST_DRIVERS = {12: 525, 13: 580}
"""Of each generation of CUDA. It runs the cubins of every NVRTC of that generation, and earlier."""
_OLDEST_OF_CUDA_12 = (5, 0)
_USE_CUDA_12 = "in a clone of pullback, run: pip install '.[cuda12]'"


def check_driver() -> None:
    needed, _ = nvrtc_version()
    major, minor = divmod(check(cu.cuDriverGetVersion()) // 10, 100)
    if major < needed:
        raise DeviceError(
            f"CUDA is unavailable: the NVIDIA driver is for CUDA {major}.{minor}, and the "
            f"compiler for CUDA {needed}. Install the driver {_FIRST_DRIVERS[needed]} or newer"
            + (f"; or, {_USE_CUDA_12}" if major == 12 else "")
        )


def inspect(index: int) -> tuple[str, Target]:
    """A GPU's model and target. It raises if kernels cannot be compiled for it."""
    handle = check(cu.cuDeviceGet(index))

    def attribute(suffix: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{suffix}")
        return int(check(cu.cuDeviceGetAttribute(key, handle)))

    model = check(cu.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
    capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    _check_capability(model, capability)
    return model, cuda_target(*capability, attribute("MULTIPROCESSOR_COUNT"))


def _check_capability(model: str, capability: tuple[int, int]) -> None:
    supported, version = supported_capabilities(), nvrtc_version()
    if capability in supported:
        return
    if capability < _OLDEST_OF_CUDA_12:
        advice = f"It needs a GPU of {_dotted(_OLDEST_OF_CUDA_12)} or more; or try 'webgpu'"
    elif capability < supported[0]:
        advice = f"It needs {_dotted(supported[0])} or more. For this GPU, {_USE_CUDA_12}"
    else:
        package = "nvidia-cuda-nvrtc" + ("-cu12" if version[0] == 12 else "")
        advice = f"For a newer one, run: pip install --upgrade {package}"
    raise DeviceError(
        f"{model} has compute capability {_dotted(capability)}, for which NVRTC "
        f"{_dotted(version)} cannot compile. {advice}"
    )


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
