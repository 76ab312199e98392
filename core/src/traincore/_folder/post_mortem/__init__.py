"""What an attempt leaves in the run's folder for whoever asks later what went wrong.

`writer` owns the files. `packages` and `diff` describe the code that ran, and `code_secrets` hides
the secrets in it.
"""
