"""vLLM's CPU platform, with no compiled kernels, and scheduled as a GPU would be."""

from vllm.platforms.cpu import CpuPlatform

CACHE_BYTES = 400_000_000


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM inspects a model's class in another process to leave CUDA alone, which takes a whole start-up.
        registry._run_in_subprocess = lambda call: call()

    @classmethod
    def check_and_update_config(cls, config):
        scheduler, parallel, cache = config.scheduler_config, config.parallel_config, config.cache_config
        as_on_a_gpu = scheduler.async_scheduling, parallel.distributed_executor_backend
        parallel.worker_cls = "cpu_platform.worker.Worker"
        config.compilation_config.mode = type(config.compilation_config.mode).NONE
        super().check_and_update_config(config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = as_on_a_gpu
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or CACHE_BYTES
