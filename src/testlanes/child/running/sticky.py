"""Ends the session after a failure that leaves the process's device unusable."""

import re
from collections.abc import Generator, Sequence

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import STICKY, Step, TestTask
from testlanes.child.recording.recorder import ASKED_BY_THE_RUNNER
from testlanes.child.recording.reports import output_of, text_of_error
from testlanes.child.selecting.selector import key_of

__tracebackhide__ = True

# After each of these, say the vendors' docs, every later call of the process fails too.
_FATAL_TO_A_CONTEXT = (
    # CUDA's and HIP's texts.
    r"an illegal (memory access|instruction) was encountered|unspecified launch failure",
    r"device-side assert triggered|the launch timed out and was terminated",
    r"uncorrectable (ECC|NVLink) error|Memory access fault by GPU",
    r"operation not supported on global/shared address space",
    r"Invalid access of peer GPU memory over nvlink or a hardware error",
    r"tensor memory not completely freed|the MPS client has been terminated by the server",
    r"an async error has occur+ed in external entity outside of CUDA",
    # Errors of other libraries have these words too, so CUDA or HIP must be named. The bound
    # keeps the search linear on a long line.
    r"(?i:cuda|hip).{0,200}(misaligned address|hardware stack error|invalid program counter)",
    # What the driver prints at a kernel's assert. The next call may then fail in any library.
    r"block: \[\d+,\d+,\d+\], thread: \[\d+,\d+,\d+\] Assertion `",
    # cuBLAS has only these for a context that is broken, though they have other causes too.
    r"CUBLAS_STATUS_(EXECUTION_FAILED|NOT_INITIALIZED|INTERNAL_ERROR|MAPPING_ERROR)",
    # PhysX gives the number of CUDA's error.
    r"PhysX.{0,200}Error code (214|220|226|700|702|710|71[4-9]|721|810|911)\b",
    # The errors' names, in the runtime's and in the driver's spelling.
    r"(cuda|hip)Error(IllegalAddress|IllegalInstruction|MisalignedAddress|InvalidAddressSpace"
    r"|InvalidPc|HardwareStackError|LaunchFailure|LaunchTime[oO]ut|Assert|ECCUncorrectable"
    r"|ECCNotCorrectable|Contained|ExternalDevice|MpsClientTerminated|TensorMemoryLeak)\b",
    r"(CUDA|HIP)_ERROR_(ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_PC|ASSERT"
    r"|INVALID_ADDRESS_SPACE|HARDWARE_STACK_ERROR|LAUNCH_FAILED|LAUNCH_TIMEOUT|ECC_UNCORRECTABLE"
    r"|CONTAINED|EXTERNAL_DEVICE|MPS_CLIENT_TERMINATED|TENSOR_MEMORY_LEAK)\b",
    r"HSA_STATUS_ERROR_(MEMORY_FAULT|MEMORY_APERTURE_VIOLATION|ILLEGAL_INSTRUCTION|EXCEPTION)",
    # Ascend: an exception or a timeout of the AI, vector or CPU cores, and bad device memory.
    r"ACL_ERROR_RT_((AICORE|AICPU|VECTOR_CORE)_(TRAP_)?(EXCEPTION|TIMEOUT)|DEVICE_MEM_ERROR"
    r"|DRV_INTERNAL_ERROR)",
    # 507899 is the driver's own error, which each allocation gets after one of those.
    r"(?i:error|code|ret|rc|result|failed)\D{0,12}\b(5070(1[4-8]|3[4-6]|5[34])|507899)\b",
)


def is_sticky(text: str, own_patterns: Sequence[str] = ()) -> bool:
    return any(re.search(pattern, text) for pattern in (*_FATAL_TO_A_CONTEXT, *own_patterns))


class StickyErrors:
    def __init__(self, task: TestTask, journal: JournalWriter) -> None:
        self._patterns, self._journal = task.restart_on, journal

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # An expected failure spoils the device all the same.
        if report.failed or (report.skipped and hasattr(report, "wasxfail")):
            text = f"{text_of_error(call, report)}\n{output_of(report)}"
            if is_sticky(text, self._patterns):
                self._journal.write(Step.NOTED, key=key_of(item), topic=STICKY, fact=True)
                self._journal.write(Step.STOPPED_EARLY)
                # Stop before this test's teardown, so that it takes the wider fixtures too.
                item.session.shouldfail = item.session.shouldfail or ASKED_BY_THE_RUNNER
        return report
