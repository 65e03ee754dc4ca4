"""Only the functions that stored pickles of patched models name. The code is in `normgen.torch.patching`."""
