from support import victims
from support.processes import run_child


def test_past_each_limit_comes_a_quick_refusal_in_little_memory(tmp_path):
    child = run_child(victims.refusals_under_caps, tmp_path)
    assert child.result == [
        *("ConfigError", "DamagedCheckpointError", "StateError"),
        *("LogError", "LogError"),
    ], child.output
