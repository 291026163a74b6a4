"""Native code between Python and the kernels. It is compiled like a kernel."""
