"""Ends the session after a failure that leaves the process's device unusable."""

import re
from collections.abc import Generator

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import STICKY, Step, TestTask
from testlanes.child.recorder import ASKED_BY_THE_RUNNER
from testlanes.child.reports import output_of, text_of_error
from testlanes.child.selector import KEY

__tracebackhide__ = True

# After each of these, say the vendors' docs, every later call of the process fails too.
_FATAL_TO_A_CONTEXT = (
    # CUDA's and HIP's texts.
    r"an illegal (memory access|instruction) was encountered|unspecified launch failure",
    r"device-side assert triggered|the launch timed out and was terminated",
    r"uncorrectable (ECC|NVLink) error|Memory access fault by GPU",
    r"operation not supported on global/shared address space",
    r"(?i:cuda|hip).*(misaligned address|hardware stack error|invalid program counter)",
    # Their names, in the runtime's and in the driver's spelling.
    r"(cuda|hip)Error(IllegalAddress|IllegalInstruction|MisalignedAddress|InvalidAddressSpace"
    r"|InvalidPc|HardwareStackError|LaunchFailure|LaunchTime[oO]ut|Assert|ECCUncorrectable"
    r"|ECCNotCorrectable|Contained|ExternalDevice|MpsClientTerminated|TensorMemoryLeak)\b",
    r"(CUDA|HIP)_ERROR_(ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_PC|ASSERT"
    r"|INVALID_ADDRESS_SPACE|HARDWARE_STACK_ERROR|LAUNCH_FAILED|LAUNCH_TIMEOUT|ECC_UNCORRECTABLE"
    r"|CONTAINED|EXTERNAL_DEVICE|MPS_CLIENT_TERMINATED|TENSOR_MEMORY_LEAK)\b",
    r"HSA_STATUS_ERROR_(MEMORY_FAULT|MEMORY_APERTURE_VIOLATION|ILLEGAL_INSTRUCTION|EXCEPTION)",
    # Ascend: an exception or a timeout of the AI, vector or CPU cores, and bad device memory.
    r"ACL_ERROR_RT_((AICORE|AICPU|VECTOR_CORE)_(TRAP_)?(EXCEPTION|TIMEOUT)|DEVICE_MEM_ERROR)",
    r"(?i:error|code|ret|rc|result)\D{0,12}\b5070(1[4-8]|3[4-6]|5[34])\b",
)


class StickyErrors:
    def __init__(self, task: TestTask, journal: JournalWriter) -> None:
        self._patterns, self._journal = (*_FATAL_TO_A_CONTEXT, *task.restart_on), journal

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # One that was expected spoils the device all the same.
        if report.failed or (report.skipped and hasattr(report, "wasxfail")):
            text = f"{text_of_error(call, report)}\n{output_of(report)}"
            if any(re.search(pattern, text) for pattern in self._patterns):
                key = item.stash.get(KEY, item.nodeid)
                self._journal.write(Step.NOTED, key=key, topic=STICKY, fact=True)
                self._journal.write(Step.STOOD_DOWN)
                # Already now, so that this test's teardown takes the wider fixtures too.
                item.session.shouldfail = item.session.shouldfail or ASKED_BY_THE_RUNNER
        return report
