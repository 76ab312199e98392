import subprocess
import sys


def test_the_helpers_for_plugins_do_not_import_torch():
    script = (
        "from traincore import Backoff, BestValue, ClientProcess, MovingAverage, "
        "replace_atomically, split_name; import sys; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
