"""Models and inputs as users have them, good and bad."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import compmode
from compmode.onnx.inputs import completed
from compmode.onnx.model import Model
from tests.onnx.making import chain, model, normal

TEXT = model(
    """g (int64[batch, length] ids, int64[batch, length] attention_mask, float[batch, 3] x) => (float y) {
        flat = Flatten(ids)
        y = Gather(table, flat)
    }""",
    table=normal(50, 4),
)
GIVEN = {"ids": np.array([[1, 2]]), "attention_mask": np.array([[1, 0]]), "x": normal(1, 3)}


def inputs_of(proto, given=None, seed=None, shapes=None, ranges=None):
    return completed(Model(proto), given, seed, shapes or {}, ranges or {})


def test_generated_inputs_are_valid_and_follow_the_seed():
    made = inputs_of(TEXT, shapes={"ids": (8, 100)})
    assert [array.shape for array in made.values()] == [(8, 100), (8, 100), (8, 3)]
    assert (made["ids"].min(), made["ids"].max()) == (0, 49)
    assert made["attention_mask"][:, 0].all()
    assert set(made["attention_mask"].flat) == {0, 1}
    np.testing.assert_equal(inputs_of(TEXT, seed=0, shapes={"batch": 8, "length": 100}), made)
    assert not np.array_equal(inputs_of(TEXT, seed=1, shapes={"ids": (8, 100)})["x"], made["x"])
    assert set(inputs_of(TEXT, ranges={"ids": (7, 8)})["ids"].flat) == {7, 8}
    assert inputs_of(TEXT, {"ids": GIVEN["ids"]}, seed=0)["attention_mask"].shape == (1, 2)


def test_every_kind_of_file_gives_the_same_inputs(tmp_path):
    np.savez_compressed(tmp_path / "all.npz", **GIVEN)
    np.savez(tmp_path / "unnamed.npz", *GIVEN.values())
    (tmp_path / "set").mkdir()
    for place, (name, array) in enumerate(GIVEN.items()):
        np.save(tmp_path / f"{name}.npy", np.asfortranarray(array).astype(array.dtype.newbyteorder(">")))
        onnx.save_tensor(numpy_helper.from_array(array, name), tmp_path / f"tensor{place}.pb")
        onnx.save_tensor(numpy_helper.from_array(array), tmp_path / "set" / f"input_{place}.pb")
    for given in (
        tmp_path / "all.npz",
        tmp_path / "unnamed.npz",
        tmp_path / "set",
        sorted(tmp_path.glob("*.npy")),
        sorted(tmp_path.glob("*.pb"), reverse=True),
        [f"{name}={tmp_path}/tensor{place}.pb" for place, name in enumerate(GIVEN)],
        dict.fromkeys(GIVEN, tmp_path / "all.npz"),
        {name: torch.from_numpy(array) for name, array in GIVEN.items()},
    ):
        np.testing.assert_equal(inputs_of(TEXT, given), GIVEN)


def test_bfloat16_survives_a_numpy_file(tmp_path):
    values = normal(4).astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "any.npy", values)
    read = inputs_of(model("g (bfloat16[4] x) => (bfloat16[4] y) { y = Neg(x) }"), tmp_path / "any.npy")["x"]
    assert (read.dtype, read.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"given": {**GIVEN, "id": 1}}, "unknown input 'id': did you mean 'ids'"),
        (
            {"given": {"ids": GIVEN["ids"]}},
            r"also needs the input 'attention_mask' \(int64\[batch, length\]\)",
        ),
        ({"given": {**GIVEN, "x": np.zeros((1, 3))}}, r"'x' has dtype float64, but the model takes float32"),
        (
            {"given": {**GIVEN, "x": normal(1, 4)}},
            r"'x' has shape \[1, 4\], but the model takes float32\[batch, 3\]",
        ),
        ({"given": {**GIVEN, "x": normal(2, 3)}}, "'batch' is 1 in 'ids', but 2 in 'x'"),
        ({"given": [normal(2)]}, "inputs are a dict of arrays by name"),
        ({"given": "nowhere.npz"}, "cannot read nowhere.npz: No such file"),
        ({"shapes": {"x": (2, 4)}}, r"'x' has shape \[2, 4\]"),
        ({"shapes": {"bach": 2}}, "did you mean 'batch'"),
        ({"shapes": {"x": (-1, 3)}}, "whole numbers"),
        ({"ranges": {"ids": (5, 1)}}, "the lower first"),
        ({"ranges": {"ids": (0.5, 1)}}, "whole numbers that int64 holds"),
        ({"seed": -1}, "the seed"),
    ],
)
def test_a_bad_input_gets_one_line(arguments, message):
    with pytest.raises(compmode.ConfigError, match=message) as raised:
        inputs_of(TEXT, **arguments)
    assert "\n" not in str(raised.value)


def test_a_damaged_or_pickled_input_file_is_refused(tmp_path):
    np.savez(tmp_path / "cut.npz", **GIVEN)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:-40])
    np.save(tmp_path / "x.npy", np.array([{}]))
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_array(GIVEN["x"], "x").SerializeToString()[:-3])
    for name, message in (("cut.npz", "truncated"), ("x.npy", "pickled"), ("x.pb", "truncated")):
        with pytest.raises(compmode.ConfigError, match=f"{name} .*{message}"):
            inputs_of(TEXT, tmp_path / name)


def test_a_model_cut_anywhere_is_called_truncated(tmp_path):
    data, file = chain().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data) - 2):  # the last two bytes are the opset's version
        file.write_bytes(data[:length])
        with pytest.raises(compmode.ConfigError, match=r"cut\.onnx is truncated"):
            Model(file)


def test_external_data_that_is_short_missing_or_not_loaded(tmp_path):
    file, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(chain(), file, save_as_external_data=True, location=data.name, size_threshold=0)
    with pytest.raises(compmode.ConfigError, match="pass the model's path"):
        Model(onnx.load(file, load_external_data=False))
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(compmode.ConfigError, match=r"m\.data is truncated"):
        Model(file)
    data.unlink()
    with pytest.raises(compmode.ConfigError, match=r"m\.data, which is missing"):
        Model(file)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(ghost)", "'ghost', which nothing produces"),
        ("y = Add(x, y)", "cycle"),
        ("y = Pow(x)", "lacks its input Y"),
    ],
)
def test_a_broken_graph_is_refused(body, message):
    with pytest.raises(compmode.ConfigError, match=message):
        Model(model(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize("name", ["x.pt", "x.npz", "x"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_of_torch_save_is_named_as_such(tmp_path, name, zipped):
    torch.save({"x": torch.ones(1, 3)}, tmp_path / name, _use_new_zipfile_serialization=zipped)
    for proto, given in ((TEXT, tmp_path / name), (TEXT, {"x": tmp_path / name}), (tmp_path / name, None)):
        with pytest.raises(compmode.ConfigError, match=r"written by torch\.save"):
            inputs_of(proto, given)
