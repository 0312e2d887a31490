"""Copies between devices, on the fake driver. Prints, as JSON, the peers with access to each, and any violations."""

import ctypes
import json

import torch

driver, count = ctypes.CDLL("libcuda.so.1"), torch._C._cuda_getDeviceCount()
tensors = [torch.empty(8 << 20, dtype=torch.uint8, device=device) for device in range(count)]
tensors[-1].copy_(tensors[0])
tensors[1].copy_(tensors[-1])
# A reader on another device's default stream, which only record_stream tells of.
work, address = ctypes.c_void_p(), ctypes.c_void_p(tensors[0].data_ptr())
if torch.cuda.can_device_access_peer(1, 0):
    tensors[0].copy_(tensors[1])
    with torch.cuda.device(1):
        assert driver.fakeLaunch(None, address, ctypes.c_size_t(1), ctypes.byref(work)) == 0
    tensors[0].record_stream(torch.cuda.default_stream(1))
    tensors[0] = None
    assert torch.empty(8 << 20, dtype=torch.uint8, device=0).data_ptr() != address.value
del tensors
torch.cuda.empty_cache()

peers, mask, violations = {}, ctypes.c_uint32(), ctypes.c_char_p()
for device in range(count):
    driver.fakePeers(device, ctypes.byref(mask))
    peers |= {device: [peer for peer in range(count) if mask.value >> peer & 1]} if mask.value else {}
driver.fakeViolations(ctypes.byref(violations))
held = sum(map(torch.cuda.memory_reserved, range(count)))
print(json.dumps({"peers": peers, "violations": violations.value.decode(), "held": held}))
