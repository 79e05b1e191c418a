"""The cpu runner, rounded copies of a model for it, and the kernels as stand-ins for single modules."""
