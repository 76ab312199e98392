"""Storing frozen tensors once for all of a run's checkpoints, or only their digests.

A frozen tensor is taken out of its file, which then names it by the digest of its contents. A
*shared* one lies in a file that each checkpoint has a hard link to. A *skipped* one is stored
nowhere, and a resume takes it from the script.

`selection` says which tensors look frozen, and `digests` tells whether they are. `saving` takes
them out, into `shared_files`. `loading` puts them back, from those files or from `script`.
"""
