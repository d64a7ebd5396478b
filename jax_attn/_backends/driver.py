"""What this machine's NVIDIA driver supports."""

import ctypes

# The first series of drivers that runs a build of each major version of CUDA.
FIRST_DRIVERS = {12: 525, 13: 580}


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as 12080 for 12.8. None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def dotted(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"
