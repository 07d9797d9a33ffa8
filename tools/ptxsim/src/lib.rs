//! A stand-in CUDA driver that executes PTX on the CPU.
