"""A simulated NVIDIA GPU, on which the `gpu` tests run wherever there is no real one.

    pytest -m gpu --simulated-gpu turing
    python -m tests.simulated_gpu ampere train rows.csv --out model

It is a PrivateUse1 device that runs the CPU's kernels. Like CUDA, it refuses mixed devices, casts
under autocast, has its own random state, and reserves memory in segments until none is left. It
also counts the times that the host would wait.

It captures and replays CUDA graphs. Capture computes nothing, allocates from a private pool, and
refuses whatever makes the host wait. A replay reruns the recorded kernels on the same addresses.

Every kernel ends before its launch returns, but the order that streams promise is checked. Using
memory that another stream may still be using, with a write on either side, raises "Race between
streams". So does the host's use of pinned memory before it has waited for a copy. A write through
numpy is found at the next wait, and a read through numpy is not found. Nor is a race between the
branches of one graph.

It keeps these faults of torch 2.11 to 2.13, so that code which meets one fails here too:
- A failed capture leaves the generator unusable until a later capture ends well, and keeps its pool
  until `torch._C._cuda_releasePool` is called.
- Autograd does not pass `window_size` on to the efficient attention kernel's backward pass.
- With `cu_seqlens`, that backward pass does not repeat the forward pass's dropout.

Its `device.type` is "simulated", since torch keeps "cuda" for itself. So a test names the device as
`find_device("cuda").torch`, not as "cuda", and code that compares the type with "cuda" takes its
other branch. `Tensor.is_cuda` is true.

For several GPUs, `two_cards.py` gives each of snugfit's processes one of its own.

It does not model speed, NCCL, the rounding of CUDA's kernels, workspaces other than packed
attention's, or `expandable_segments`, which Windows ignores too. Its memory is the process's own,
and so counts as RAM as well.
"""
