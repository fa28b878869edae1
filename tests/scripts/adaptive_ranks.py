"""Two gloo ranks of different speeds under AdaptiveBatchSize. Each writes what it saw."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import feedline as fl
from feedline.torch import AdaptiveBatchSize

folder = Path(sys.argv[1])
child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
cloud = np.random.default_rng(0).normal(0.5, 5, (60_000, 16)).astype(np.float32)
loader = fl.Loader(fl.from_arrays({"x": cloud}), 8, shuffle=True, output="torch")
centre = torch.nn.Linear(1, 16, bias=False)
torch.nn.init.zeros_(centre.weight)
model = torch.nn.parallel.DistributedDataParallel(centre)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
adaptive = AdaptiveBatchSize(loader, optimizer, 64)
found = {"seen": [], "sizes": [], "factors": []}
for batch in loader:
    optimizer.zero_grad()
    ((batch["x"] - model(torch.ones(1))).square().sum(1).mean() / 2).backward()
    time.sleep(0.002 * rank)
    adaptive.step()
    found["seen"] += batch.indices[batch.valid].tolist()
    found["sizes"].append(adaptive.batch_size)
    found["factors"].append(adaptive.lr_factor)
found["noise_scale"] = adaptive.noise_scale
found["expected"] = float(cloud.var(0).sum() / np.square(cloud.mean(0)).sum())
(folder / f"{rank}.json").write_text(json.dumps(found))
dist.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
