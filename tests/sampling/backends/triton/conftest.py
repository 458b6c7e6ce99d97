from tests.sampling.devices import CAN_RUN_KERNELS

# Triton's interpreter must be chosen before its import, so test_gpu_builds.py runs these in a process of their own.
collect_ignore = [] if CAN_RUN_KERNELS else ["test_gpu_kernels.py", "test_token_logprobs.py", "test_traffic.py"]
