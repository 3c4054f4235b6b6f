"""A small training run that saves after each step: `resumable.py PATH DEVICE [STEP TO DIE IN]`."""

import os
import signal
import sys
from pathlib import Path

import pullback as pb
from pullback import nn

STEPS = 6


def train(path, device, fatal_step=None):
    pb.manual_seed(1)
    layers = [
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4),
        nn.Dropout(0.3),
        nn.Flatten(),
        nn.Linear(24, 5),
    ]
    model = nn.Sequential(*layers).to(device, memory_format=pb.channels_last)
    optimizer = pb.optim.AdamW(model.parameters(), 0.05)
    schedule = pb.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    parts, done = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0
    if path.exists():
        saved = pb.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        pb.set_rng_state(saved["rng"])
        done = saved["step"]

    @pb.jit
    def step():
        x, labels = pb.randn(8, 3, 2, 3, device=device), pb.randint(5, (8,), device=device)
        optimizer.zero_grad()
        with pb.autocast(device, pb.bfloat16):
            loss = pb.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()

    for number in range(done + 1, STEPS + 1):
        step()
        schedule.step()
        if number == fatal_step:  # In the middle of saving, with the new file still unnamed.
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        state = {name: part.state_dict() for name, part in parts.items()}
        pb.save(state | {"rng": pb.get_rng_state(), "step": number}, path)
    return len(step.graphs)


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
