"""The cffi binding of the C library: forward pass, sampler and grammar matcher."""
