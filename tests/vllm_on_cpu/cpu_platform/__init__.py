"""For tests only: a platform plugin under which vLLM's CUDA wheel runs on a CPU.

Triton's interpreter runs the real GPU model runner and sampler. `.ci/vllm-env` has Python import this file as
it starts, since Triton and vLLM read these settings when they are imported.
"""

import os

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # These keep vLLM from looking up the machine's address, listening on it, or reporting its use.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


def register():
    return "cpu_platform.platform.Platform"
