"""Running a script on several gloo ranks, and what such scripts share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TESTS = Path(__file__).parent
# Nothing may look for a hub, a cloud or a GPU.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
}


def launch(script, folder, *arguments, ranks=2):
    """The ranks meet through a file, so that no port is opened."""
    processes = []
    logs = [folder / f"rank{rank}.log" for rank in range(ranks)]
    (folder / "meeting").unlink(missing_ok=True)
    for rank, log in enumerate(logs):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
        env = (
            os.environ | OFFLINE | {name: str(value) for name, value in place.items() if ranks > 1}
        )
        with log.open("w") as file:
            command = [sys.executable, TESTS / "scripts" / script, folder, *arguments]
            processes.append(
                subprocess.Popen(command, env=env, cwd=folder, stdout=file, stderr=file)
            )
    try:
        # If one fails, the others may wait for it for ever.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert codes == [0] * ranks, "\n".join(log.read_text()[-5000:] for log in logs)


def join():
    """In a script: its folder."""
    folder = Path(sys.argv[1])
    if "RANK" in os.environ:
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group("gloo", f"file://{folder}/meeting", **place)
    return folder


def of_all_ranks(items):
    if not dist.is_initialized():
        return list(items)
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]


class Points(torch.utils.data.Dataset):
    """Each sample has its number and a random value. Only Feedline's engine can load it."""

    def __init__(self, count=48):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        import feedline as fl

        fl.rng()
        return {"n": index, "x": torch.rand(4)}


def rows(batch):
    return list(zip(batch["n"].tolist(), batch["x"][:, 0].tolist(), strict=True))


def assert_each_once(seen, count=48):
    assert sorted(n for n, _ in of_all_ranks(seen)) == list(range(count))
