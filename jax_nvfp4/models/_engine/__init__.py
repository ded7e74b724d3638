"""What runs a decoder on tokens. It knows nothing of text. `docs/design.md` says how the parts work together.

The ways in:   engine.py and generate.py, around loop.py; scoring.py
Plain Python:  scheduler.py decides, with allocator.py, capacity.py, pool.py and backoff.py; plan.py is what it says
Between:       runner.py turns a plan into calls, whose shapes are in sizes.py
The device:    programs.py, with rows.py, drafters.py, memory.py and, for a mesh, per_device.py
"""
