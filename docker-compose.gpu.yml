# Lets the demo share one GPU: `fmfl deploy demo --gpu`. Needs the NVIDIA Container Toolkit.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  superlink: *gpu
  trainer-1: *gpu
  trainer-2: *gpu
  trainer-3: *gpu
