"""What a GPU reports about itself, as a target for the scheduler."""

import os
from ctypes import c_int

from normgen.device import driver
from normgen.errors import DeviceError
from normgen.schedule.profiles.profile import Profile
from normgen.schedule.target import Target


def target_of(device: int) -> Target:
    """`device` is the driver's handle. The usual card of its architecture fills in what it reports as 0."""

    def reported(attribute: int) -> int:
        return driver.fetch(c_int, "cuDeviceGetAttribute", attribute, device)

    usual = Target.of(10 * reported(driver.DEVICE_MAJOR) + reported(driver.DEVICE_MINOR))
    # Two transfers in each cycle. An integrated GPU's memory clock does not keep to that rule.
    dram_kbit_per_s = 2 * reported(driver.DEVICE_MEMORY_CLOCK_KHZ) * reported(driver.DEVICE_MEMORY_BUS_BITS)
    dram_gb_per_s = 0 if reported(driver.DEVICE_INTEGRATED) else round(dram_kbit_per_s / 8e6)
    profile = Profile(
        sms=_usable(reported(driver.DEVICE_SM_COUNT)),
        clock_mhz=reported(driver.DEVICE_CLOCK_KHZ) // 1000 or usual.profile.clock_mhz,
        dram_gb_per_s=dram_gb_per_s or usual.profile.dram_gb_per_s,
        l2_bytes=reported(driver.DEVICE_L2_BYTES) // usual.limits.l2_partitions or usual.profile.l2_bytes,
    )
    return Target.of(usual.arch, profile)


def _usable(sms: int) -> int:
    most = os.environ.get("NORMGEN_MAX_SMS", "").strip() or str(sms)
    if not most.isdecimal() or int(most) < 1:
        raise DeviceError(f"NORMGEN_MAX_SMS is `{most}`; set it to a number of SMs, such as 16, or unset it")
    return min(sms, int(most))
