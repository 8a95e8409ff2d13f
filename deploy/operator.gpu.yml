# Gives the SuperLink a GPU, on which it measures updates. Needs the NVIDIA Container Toolkit.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  superlink: *gpu
