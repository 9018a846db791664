"""Inference back ends for the CPU and CUDA."""
