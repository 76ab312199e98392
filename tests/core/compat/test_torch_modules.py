"""What the state relies on inside torch's modules, optimizers and generators."""

import warnings

import torch
from torch import nn
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

from traincore._compat import generators, modules, optimizers


def test_wrappers_name_what_they_wrap():
    layer = nn.Linear(1, 1)
    for wrapper in (torch.compile(layer, backend="eager"), nn.DataParallel(layer)):
        assert wrapper.get_submodule(modules.wrapped_name(wrapper)) is layer
    assert modules.wrapped_name(nn.ModuleDict({"module": layer})) is None


def test_a_layers_own_children_parameters_and_buffers():
    norm = nn.BatchNorm1d(1)
    assert list(modules.children(nn.Sequential(norm, norm))) == [("0", norm), ("1", norm)]
    assert dict(modules.own_parameters(norm)) == dict(norm.named_parameters())
    assert dict(modules.own_buffers(norm)) == dict(norm.named_buffers())


def test_attributes_are_all_that_a_state_dict_leaves_out_and_nothing_of_torchs():
    layer = nn.Dropout(0.5)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("table", None, persistent=False)
    layer.register_forward_hook(lambda *_: None)
    assert modules.own_attributes(layer) == {"p": 0.5, "inplace": False, "table": None}
    layer.add_module(FSDP_WRAPPED_MODULE, nn.Identity())
    assert modules.own_attributes(layer) == {}


def test_the_quick_look_sees_what_is_set_but_not_the_mode():
    def differs_after(change):
        before = modules.attribute_objects(layer := nn.Dropout())
        change(layer)
        return modules.attribute_objects(layer) != before, modules.has_unsaved_buffers(layer)

    assert differs_after(lambda m: m.eval()) == (False, False)
    assert differs_after(lambda m: setattr(m, "p", 0.1)) == (True, False)
    assert differs_after(lambda m: m.add_module("child", nn.Tanh())) == (True, False)
    assert differs_after(lambda m: m.register_buffer("x", None, persistent=False)) == (True, True)


def test_setting_attributes_and_buffers():
    layer = nn.Dropout(0.5)
    modules.set_attribute(layer, "p", 0.1, as_buffer=False)
    for value in (1.0, 2.0):
        modules.set_attribute(layer, "table", torch.tensor(value), as_buffer=True)
    assert (layer.p, layer.get_buffer("table"), layer.state_dict()) == (0.1, 2.0, {})
    assert (modules.is_buffer(layer, "table"), modules.is_buffer(layer, "p")) == (True, False)


def test_versions_reach_the_layers():
    norm, versions = nn.BatchNorm1d(1), []
    norm.register_load_state_dict_pre_hook(lambda *args: versions.append(args[3].get("version")))
    norm.load_state_dict(dict(live := norm.state_dict()))
    norm.load_state_dict(modules.with_versions(live.items(), live))
    assert versions == [None, 2]


def test_writes_in_place_are_counted():
    before = modules.write_count(tensor := torch.zeros(2))
    tensor[0] = 1
    assert modules.write_count(tensor) > before


def test_a_scheduler_does_not_warn_of_an_optimizer_that_is_marked_as_stepped():
    for is_marked in (False, True):
        optimizer = torch.optim.SGD([torch.ones(1)], 1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if is_marked:
            optimizers.mark_stepped(optimizer)
        with warnings.catch_warnings(record=True, action="always") as given:
            scheduler.step()
        assert len(given) == (not is_marked)
        assert optimizers.last_rates(scheduler) == [0.5]


def test_the_generator_of_mps_is_where_it_was():
    assert callable(torch.mps._get_default_mps_generator)
    if torch.backends.mps.is_available():
        assert generators.mps_generator().device.type == "mps"
