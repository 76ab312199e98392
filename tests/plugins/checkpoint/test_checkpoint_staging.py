"""The staging buffer in a process that was forked, as a loader's worker is."""

import subprocess
import sys

# The child maps memory of its own, frees the buffer as its garbage collector might, and then uses
# its own memory. A hole in the buffer's place would be reused, and then unmapped with the buffer.
FORK_AND_FREE = """
import mmap, os, sys, torch
from traincore_checkpoint._staging import StagingBuffer
from traincore_checkpoint._tensor_file import TensorFile

buffer = StagingBuffer()
buffer.copy({"file": TensorFile("", None, {"weight": torch.ones(1 << 22)})})
if not os.fork():
    own = [mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE) for _ in range(256)]
    buffer.release()
    for memory in own:
        memory[0] = 1
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_process_can_free_the_buffer():
    done = subprocess.run([sys.executable, "-c", FORK_AND_FREE], capture_output=True, text=True)
    assert done.stdout.strip() == "0", done.stderr
