"""A compiled step as a folder that needs nothing of the process, or the release, that wrote it.

The folder's library holds the kernels, their launch tables and the arithmetic of the host. A loader
knows only the manifest and the two functions of `support/stages.h`.
"""
