"""Times the KV write into caches of 100 MB and of 20 GB, after checking that both get the same rows."""

import functools

import torch

from benchmarks.harness import gpu
from benchmarks.rows.library import kv_write

PAGES = {"100 MB": 1536, "20 GB": 307_200}
SETS = 8


def main() -> None:
    gpu.share_stream()
    for tokens in (8192, 64):
        written = []
        for label, pages in PAGES.items():
            row = kv_write(tokens, pages)
            caches = {
                name: torch.zeros(row.inputs[name].shape, dtype=torch.bfloat16, device="cuda")
                for name in row.names("state")
            }
            sets = []
            for seed in range(SETS):
                torch.manual_seed(seed)
                given = {
                    name: gpu.make(array)
                    for name, array in row.inputs.items()
                    if name not in (*caches, "slots")
                }
                sets.append(given | caches | {"slots": gpu.make(row.inputs["slots"])})
            row.operator(**sets[0])
            written.append(torch.stack([cache.flatten(0, 1)[sets[0]["slots"]] for cache in caches.values()]))
            torch.testing.assert_close(written[-1][1], sets[0]["v"], rtol=0, atol=0)
            torch.testing.assert_close(written[-1], written[0])
            time = gpu.microseconds([functools.partial(row.operator, **inputs) for inputs in sets])
            print(f"{tokens} tokens into {label}: {time:.1f} us")
            del caches, sets


if __name__ == "__main__":
    main()
