"""Models, data and LoRA steps: the only code that knows torch. NumPy crosses the boundary.

`settings` and `task` are light to import, `corpus` loads `datasets`, and `trainer` loads torch.
"""
