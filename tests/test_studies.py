"""The studies train what they say, and their statistics are right. They download nothing here."""

import argparse
import json

import pytest
import timm
import torch

from examples import train
from studies import accuracy, fine_tuning, runs


def tiny_data():
    return train.Split(torch.rand(16, 1, 28, 28), torch.arange(16) % 10)


def test_interval_is_students():
    assert runs.interval([1, 2, 3, 4, 5]) == pytest.approx((3, 2.776445 * 0.5**0.5))
    paired = runs.compared([11, 21, 31], [10, 20, 30])
    assert paired["Gain, points"] == "+1.00 ± 0.00"


def share_of_seed(_data, name, seed):
    return (len(name) + seed) / 100


def test_finished_runs_are_kept_and_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")  # so that it is restored
    out = tmp_path / "runs.json"
    out.write_text(json.dumps({"a, seed 1": 77}))
    args = argparse.Namespace(data=None, seeds=2, jobs=1, out=out)
    assert runs.run_all(share_of_seed, ["a", "abc"], args) == {"a": [1, 77], "abc": [3, 4]}
    assert len(json.loads(out.read_text())) == 4


def test_wider_network_has_about_as_many_parameters_as_the_dynamic_one():
    wider, dynamic = (accuracy.parameters(accuracy.build(n)) for n in (accuracy.WIDER, "DY-ReLU-B"))
    assert dynamic <= wider <= 1.05 * dynamic


def test_costs_count_the_hyper_function(monkeypatch):
    monkeypatch.setattr(accuracy, "BATCH_SIZE", 8)
    counts = [accuracy.costs(name, tiny_data())["Multiply-adds"] for name in ("ReLU", "DY-ReLU-B")]
    plain, dynamic = (int(count.replace(",", "")) for count in counts)
    model = accuracy.build("DY-ReLU-B")
    weights = [p for name, p in model.named_parameters() if ".fc" in name and p.dim() == 2]
    assert dynamic - plain == sum(weight.numel() for weight in weights)


@pytest.mark.parametrize("name", fine_tuning.RECIPES)
def test_each_recipe_trains_its_own_parameters(name, monkeypatch):
    monkeypatch.setattr(fine_tuning, "BATCH_SIZE", 8)
    recipe = fine_tuning.RECIPES[name]
    network = timm.create_model("mobilenetv3_small_050", num_classes=10)
    before = {key: value.clone() for key, value in network.named_parameters()}
    fine_tuning.fine_tune(network, recipe, tiny_data(), seed=0)
    after = dict(network.named_parameters())
    assert not torch.equal(after["classifier.weight"], before["classifier.weight"])
    assert torch.equal(after["conv_stem.weight"], before["conv_stem.weight"]) != bool(
        recipe.pretrained
    )
    new = [value for key, value in after.items() if key.endswith("act.fc2.bias")]
    assert bool(new) == bool(recipe.new)
    assert all(value.any() for value in new)
