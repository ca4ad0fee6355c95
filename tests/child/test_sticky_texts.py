"""Which texts tell of a device that is spoilt for the rest of its process."""

import pytest

from testlanes.child.running.sticky import is_sticky

STICKY = [
    # cudaGetErrorString of CUDA 13.0, for the errors that its header calls fatal to a process.
    "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: the launch timed out and was terminated",
    "CUDA error: device-side assert triggered",
    "CUDA error: hardware stack error",
    "CUDA error: an illegal instruction was encountered",
    "CUDA error: misaligned address",
    "CUDA error: operation not supported on global/shared address space",
    "CUDA error: invalid program counter",
    "CUDA error: unspecified launch failure",
    "CUDA error: tensor memory not completely freed",
    "CUDA error: the MPS client has been terminated by the server",
    "CUDA error: an async error has occured in external entity outside of CUDA",
    # A kernel's assert, as in OptimalScale/LMFlow#114 and swc-17/SparseDrive#105.
    "Indexing.cu:1146: select: block: [182,0,0], thread: [122,0,0] Assertion `a < b` failed.",
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED",
    # Ascend, as in hw-native-sys/PTOAS#482, and in the conftest of hw-native-sys/simpler.
    "aclrtSynchronizeStream failed: 507015",
    "aclrtSynchronizeStream(stream) failed: 507015",
    "rtMalloc failed: 507899",
    # As in isaac-sim/IsaacLab#4668.
    "PhysX error: PhysX Internal CUDA error. Simulation cannot continue! Error code 719!",
]
HARMLESS = [
    "CUDA error: out of memory",
    "CUBLAS_STATUS_INVALID_VALUE",
    "runtime error: load of misaligned address 0x01 for type 'int'",
    "PhysX error: Error code 2!",
    "Error code 719",
    "assert 507015 == 507016",
]


@pytest.mark.parametrize("text", STICKY)
def test_an_error_that_spoils_the_context_is_sticky(text):
    assert is_sticky(text)


@pytest.mark.parametrize("text", HARMLESS)
def test_another_error_is_not(text):
    assert not is_sticky(text)


def test_a_long_line_that_keeps_naming_cuda_is_searched_to_its_end():
    assert is_sticky("cuda:0 " * 50_000 + "rtMalloc failed: 507899")
