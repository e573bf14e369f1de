"""Checkpoints from every format version load whole, and compute what they did."""

import io
from pathlib import Path

import pytest
import torch
from stored_models import MODELS, outputs

from dyrelu_cuda import summary

# Format 1 was written by commit 6808de5.
RECORDS = {
    f"format {path.stem}: {name}": (name, record)
    for path in sorted((Path(__file__).parent / "data/formats").glob("*.pt"))
    for name, record in torch.load(path).items()
}
every_record = pytest.mark.parametrize(("name", "record"), RECORDS.values(), ids=RECORDS)


def test_every_model_is_stored():
    assert {name for name, _ in RECORDS.values()} == set(MODELS)


@every_record
def test_state_dict(name, record):
    model = MODELS[name]()
    model.load_state_dict(record["state_dict"])
    torch.testing.assert_close(outputs(model, record["x"]), record["outputs"])


@every_record
def test_whole_model(name, record):
    model = torch.load(io.BytesIO(record["pickle"].numpy().tobytes()), weights_only=False)
    torch.testing.assert_close(model.state_dict(), record["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(outputs(model, record["x"]), record["outputs"])
    new = MODELS[name]().eval()
    assert type(model) is type(new)
    fused = [[chain.fused for chain in summary(m, record["x"]).chains] for m in (model, new)]
    assert fused[0] == fused[1]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_linear_layers_are_plain_and_return_to_zero(version):
    _, record = RECORDS[f"format {version}: dyrelu_c"]
    model = torch.load(io.BytesIO(record["pickle"].numpy().tobytes()), weights_only=False)
    assert {type(layer) for layer in model.children()} == {torch.nn.Linear}
    model.reset_parameters()
    torch.testing.assert_close(model(record["x"]), record["x"].relu() / 1.5)
