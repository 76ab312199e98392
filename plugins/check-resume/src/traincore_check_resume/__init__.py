"""`traincore check-resume`: kills and resumes a script in a scratch folder, and compares.

`_command` starts the script and judges it, without importing torch. `_script` is the plugin that
runs inside the script. The command tells the plugin what to do in a `Plan`, and the plugin
reports back in a trace file.
"""
