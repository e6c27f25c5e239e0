"""Devices, precision, memory, signals and torchrun's workers."""
