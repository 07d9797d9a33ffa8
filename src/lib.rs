//! segno runs GGUF language models on its own CUDA, WGSL and CPU kernels.
