"""Recipes for CUDA and Vulkan."""
