"""What a GPU needs: above all a draft's step as a CUDA graph, as launching kernels costs more than running them."""
