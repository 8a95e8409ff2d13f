# Gives the trainer a GPU. Needs the NVIDIA Container Toolkit.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  trainer: *gpu
