"""A simulated NVIDIA GPU, on which the `gpu` tests run wherever there is no real one.

    pytest -m gpu --simulated-gpu turing
    python -m tests.simulated_gpu ampere train rows.csv --out model

It is a PrivateUse1 device that runs the CPU's kernels. Like CUDA, it refuses mixed devices, casts
under autocast, has its own random state, and reserves memory in segments until none is left. It
also counts the copies that would make the host wait.

Its `device.type` is "simulated", since torch keeps "cuda" for itself. So a test names the device as
`find_device("cuda").torch`, not as "cuda", and code that compares the type with "cuda" takes its
other branch. `Tensor.is_cuda` is true.

It does not model speed, streams that overlap, several GPUs, the rounding of CUDA's kernels, their
workspaces, or `expandable_segments`, which Windows ignores too. Its memory is the process's own,
and so counts as RAM as well.
"""
