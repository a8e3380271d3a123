"""One file for each family of kernels. They hold no policy: callers choose every tile and block size."""
