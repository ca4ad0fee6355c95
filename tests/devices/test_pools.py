"""From the environment and what a vendor's tool prints, to a pool and its leases. No process."""

import json
import os

import pytest

from testlanes import variables
from testlanes.devices.discovery import find_pool
from testlanes.devices.vendors import Vendor
from testlanes.execute.launch.environment import Lease
from testlanes.model.control import CommandResult
from testlanes.model.errors import UsageError
from testlanes.model.settings import Settings

GIB = 2**30
TWO_GPUS = {"nvidia-smi --query-gpu": "0, GPU-aaaa, 16384, T4\n1, GPU-bbbb, 16384, T4"}
MIG = {
    "nvidia-smi --query-gpu": "0, GPU-aaaa, 143771, H200",
    "nvidia-smi -L": "GPU 0: H200 (UUID: GPU-aaaa)\n"
    "  MIG 1g.18gb     Device  0: (UUID: MIG-a)\n"
    "  MIG 2g.35gb     Device  1: (UUID: MIG-b)\n"
    "  MIG 1c.3g.71gb  Device  2: (UUID: MIG-c)",
}


def amd(*hip_ids):
    entries = [{"gpu": n, "hip_id": it, "hip_uuid": f"GPU-{it}"} for n, it in enumerate(hip_ids)]
    return {"amd-smi list": json.dumps(entries)}


@pytest.fixture
def pool_of(monkeypatch):
    """`answers` are the tool's, by the start of its command line. It fails at any other."""

    def find(answers, devices="auto", settings=None, **visible):
        for name in (*variables.OF_VENDORS, variables.LEASE):
            monkeypatch.delenv(name, raising=False)
        for name, ids in visible.items():
            monkeypatch.setenv(
                variables.LEASE if name == "LEASE" else f"{name}_VISIBLE_DEVICES", ids
            )
        tools = {command.split()[0] for command in answers}
        monkeypatch.setattr(Vendor, "is_installed", property(lambda self: self.tool in tools))

        def run(words):
            line = " ".join(words)
            texts = [text for start, text in answers.items() if line.startswith(start)]
            return CommandResult(line, "".join(texts), "" if any(texts) else "it failed")

        return find_pool(Settings(devices=tuple(devices.split(",")), **settings or {}), run)

    return find


def shown(pool, *devices):
    lease = Lease(Settings(), devices=devices, pool=pool)
    env = lease.env(lease.values("", ""))
    return {
        name.removesuffix("_VISIBLE_DEVICES"): it for name, it in env.items() if "VISIBLE" in name
    }


@pytest.mark.parametrize(
    ("answers", "devices", "visible", "ids"),
    [
        (TWO_GPUS, "auto", {"CUDA": "0,1,2,3"}, "0,1"),
        (TWO_GPUS, "auto", {"CUDA": "1,7,0"}, "1"),
        (TWO_GPUS, "auto", {"CUDA": "GPU-bb,GPU-gone"}, "GPU-bb"),
        (TWO_GPUS, "0,7,1", {}, "0,1"),
        (amd(0, 1), "auto", {"ROCR": "1", "HIP": "0,1"}, "0"),
    ],
)
def test_a_pool_has_no_device_that_the_machine_lacks(pool_of, answers, devices, visible, ids):
    pool = pool_of(answers, devices, **visible)
    assert (
        ",".join(pool.ids) == ids
        and f"so the pool has only {', '.join(pool.ids)}" in pool.cautions[0]
    )


@pytest.mark.parametrize(
    ("answers", "devices", "visible", "said"),
    [
        (TWO_GPUS, "auto", {"CUDA": "2,3"}, "knows no device 2, 3"),
        (TWO_GPUS, "4", {}, "knows no device 4"),
        ({"nvidia-smi": ""}, "auto", {"CUDA": "0"}, "cannot tell whether"),
    ],
)
def test_a_pool_of_no_real_device_is_refused(pool_of, answers, devices, visible, said):
    with pytest.raises(UsageError, match=said):
        pool_of(answers, devices, **visible)


def test_ids_that_hide_no_device_may_be_made_up(pool_of):
    assert pool_of(TWO_GPUS, "4,5", {"device_env": ()}).ids == ("4", "5")


@pytest.mark.parametrize(
    "answers",
    [amd(5, 2), {"rocm-smi --showid": "GPU[5] : x\nGPU[2] : x"}],
    ids=["amd-smi", "rocm-smi"],
)
def test_amd_counts_from_0_in_a_container(pool_of, answers):
    pool = pool_of(answers)
    assert pool.ids == ("0", "1") and pool.devices["0"].card.address in (("1",), ("2",))


def test_amd_leases_set_hips_variable_too(pool_of):
    assert shown(pool_of(amd(0, 1, 2)), "1", "2") == {"ROCR": "1,2", "HIP": "0,1"}
    assert shown(pool_of(amd(0, 1, 2))) == {"ROCR": "", "HIP": ""}
    assert shown(pool_of(amd(0, 1, 2), ROCR="1,2", CUDA="0,1"), "1") == {"CUDA": "1", "HIP": "1"}


def test_a_run_inside_an_amd_lease_keeps_to_it(pool_of):
    pool = pool_of(amd(0, 1, 2), ROCR="1,2", HIP="0,1", LEASE=f"1,2 0 {os.curdir}")
    assert pool.ids == ("1", "2") and shown(pool, "2") == {"ROCR": "2", "HIP": "0"}


@pytest.mark.parametrize(
    ("header", "rows", "usage", "ids"),
    [
        (
            "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name",
            ["0 74 0 0 Ascend950PR", "1 76 0 1 Ascend950PR"],
            "-i 1",
            "01",
        ),
        (
            "NPU ID Slot ID Chip ID Chip Phy-ID Chip Name",
            ["4 5 0 12 Ascend950PR", "7 6 0 15 Ascend950PR"],
            "-i 7",
            "01",
        ),
        (
            "NPU ID  Chip ID  Chip Logic ID  Chip Phy-ID  Chip Name",
            ["7 0 0 11 Ascend910", "7 1 1 12 Ascend910", "7 2 - - Mcu"],
            "-i 7 -c 1",
            "01",
        ),
        (
            "NPU ID  Chip ID  Chip Logic ID  Chip Name",
            ["4 0 2 Ascend 310P3", "4 1 3 Ascend 310P3"],
            "-i 4 -c 1",
            "23",
        ),
    ],
    ids=["950", "950 in a container", "910", "310"],
)
def test_ascend_is_read_by_its_header(pool_of, header, rows, usage, ids):
    memory = "HBM Capacity(MB) : 1024\nHBM Usage Rate(%) : 5"
    pool = pool_of(
        {
            "npu-smi info -m": "\n\t".join(["", header, *rows]),
            f"npu-smi info -t usages {usage}": memory,
        }
    )
    assert pool.ids == tuple(ids) and pool.memory == {ids[1]: GIB}


def test_a_mig_instance_holds_what_the_tool_says(pool_of):
    sizes = "".join(
        f"<mig_device><index>{n}</index><fb_memory_usage><total>{size}</total></fb_memory_usage></mig_device>"
        for n, size in enumerate(["Insufficient Permissions", "33280 MiB", "71424 MiB"])
    )
    report = f"<nvidia_smi_log><gpu><mig_devices>{sizes}</mig_devices></gpu></nvidia_smi_log>"
    assert pool_of(MIG | {"nvidia-smi -q -x": report}).memory == {
        "MIG-a": 16 * GIB,
        "MIG-b": 32.5 * GIB,
    }
    assert pool_of(MIG).memory == {"MIG-a": 16 * GIB, "MIG-b": 35 * 10**9}
