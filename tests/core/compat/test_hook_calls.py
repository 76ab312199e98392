"""Fails if pluggy changes the private names that the plugin manager relies on."""

import pluggy

from traincore._compat.hook_calls import call_implementations, sort_implementations, with_function


def manager_of(*answers):
    manager, hookimpl = pluggy.PluginManager("test"), pluggy.HookimplMarker("test")
    for answer in answers:
        plugin = type("Plugin", (), {"ask": hookimpl(lambda self, x, answer=answer: answer + x)})
        manager.register(plugin(), answer)
    return manager


def test_implementations_are_called_in_the_reverse_of_their_sorted_order():
    ask = manager_of("b", "c", "a").hook.ask
    sort_implementations(ask, lambda each: each.plugin_name)
    assert ask(x="!") == ["c!", "b!", "a!"]


def test_chosen_implementations_are_called_through_monitoring():
    manager, seen = manager_of("a", "b"), []
    manager.add_hookcall_monitoring(lambda name, *_: seen.append(name), lambda *_: None)
    ask = manager.hook.ask
    first = ask.get_hookimpls()[0]
    assert call_implementations(ask, [first, with_function(first, str.upper)], {"x": "x"}) == [
        *("X", "ax")
    ]
    assert seen == ["ask"]
