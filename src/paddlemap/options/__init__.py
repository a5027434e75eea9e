"""The descriptors that options are declared with, and the groups of options that the layers below `api` read."""
