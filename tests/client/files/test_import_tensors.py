"""Which array is taken as the ids, scales, and the files of PyTorch and transformers."""

import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import embank
from tests.client.files.imported import rows_of, with_hashes, with_ids

ROWS = np.random.default_rng(0).integers(-8, 8, (3, 2)) / 4  # Exact in 8 bits too.
IDS = [30, 10, 20]
BY_ID = with_ids(IDS, ROWS)
COUNTED = with_ids(range(3), ROWS)


@pytest.fixture(autouse=True)
def _files_take_several_pieces(monkeypatch):
    monkeypatch.setattr("embank.files.interchange.importing._PIECE_ROWS", 2)


@pytest.fixture
def npz(client, command, tmp_path):
    def run(arrays, *flags):
        np.savez(tmp_path / "t.npz", **arrays)
        return command(client, "import", "t", tmp_path / "t.npz", *flags)

    return run


@pytest.fixture
def pt(client, command, tmp_path):
    def run(content, *flags, **how):
        torch.save(content, tmp_path / "t.bin", **how)
        return command(client, "import", "t", tmp_path / "t.bin", *flags)

    return run


@pytest.mark.parametrize(
    ("arrays", "flags", "expected"),
    [
        ({"ids": IDS, "e": ROWS, "bias": [0.5, 1, 2]}, ["--key=e"], BY_ID),
        ({"ids": IDS, "weight": ROWS, "counts": [1, 2, 3]}, [], BY_ID),
        ({"ids": np.array(IDS, "f4")[:, None], "weight": ROWS}, [], BY_ID),
        (
            {"ids": np.array([2**63, 2**64 - 1, 0], "u8"), "e": ROWS},
            [],
            with_ids([-(2**63), -1, 0], ROWS),
        ),
        ({"ids": ["a", "é", "7"], "weight": ROWS}, [], with_hashes("aé7", ROWS)),
        ({"ids": [b"a", "é".encode(), b"7"], "weight": ROWS}, [], with_hashes("aé7", ROWS)),
        ({"ids": [1, 2, 3], "weight": ROWS}, ["--text"], with_hashes("123", ROWS)),
        ({"ids": IDS, "weight": ROWS[:, 0]}, [], with_ids(IDS, ROWS[:, :1])),
        (
            {"weight": ROWS, "bias": np.zeros(3), "mask": [True, False, True], "step": 3},
            [],
            COUNTED,
        ),
        ({"ids": [5, 6], "weight": ROWS[:2], "e": ROWS}, ["--key=e"], COUNTED),
    ],
)
def test_ids_are_taken_in_any_form(client, npz, arrays, flags, expected):
    closing_line = npz(arrays, *flags)
    assert ("count from 0" if expected is COUNTED else "in the tensor 'ids'") in closing_line
    assert rows_of(client.table("t")) == expected


@pytest.mark.parametrize(
    "others",
    [
        {"item_ids": IDS},
        {"item_ids": np.array(IDS, float)},
        {"item_ids": np.array(IDS)[:, None]},
        {"item_ids": IDS, "ids": [1, 2, 3], "users": ROWS},
    ],
)
def test_another_array_that_could_be_the_ids_needs_the_flag(client, npz, others):
    arrays = {"e": ROWS, **others}
    with pytest.raises(embank.InvalidArgument, match=r"--ids none .*\n  item_ids  \(3,"):
        npz(arrays, "--key=e")
    assert client.tables() == []
    for flag, expected in (("--ids=item_ids", BY_ID), ("--ids=none", COUNTED)):
        npz(arrays, "--key=e", flag)
        assert rows_of(client.table("t")) == expected
        client.drop_table("t")


@pytest.mark.parametrize(
    ("others", "flags", "message"),
    [
        ({"words": ["a", "b", "c"]}, [], "--ids none"),
        ({"words": np.array(["a", "b", "c"], object)}, [], "--ids none"),
        ({"ids": [1, 2], "bias": np.ones(3)}, [], r"must be \(3,\) of integers"),
        ({"ids": [1, 2, 2.5]}, [], "an id is 2.5"),
        ({"ids": np.array([1, 2, 2**24], "f4")}, [], "may have lost digits as float32"),
        ({"item_ids": IDS}, ["--ids=item_id"], r"'item_id', .*\n  item_ids"),
        ({}, ["--no-header"], "--no-header was given, but does not apply"),
        ({}, ["--text"], "--text was given, but does not apply"),
    ],
)
def test_doubtful_ids_are_refused(client, npz, others, flags, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        npz({"e": ROWS, **others}, "--key=e", *flags)
    assert client.tables() == []


def test_words_that_are_not_unicode_are_refused(npz):
    with pytest.raises(embank.DataLoss, match="not Unicode"):
        npz({"weight": ROWS, "ids": np.array([97, 98, 2**31], "u4").view("U1")})


def save_fp8(path, others):
    weight = torch.tensor(ROWS).to(torch.float8_e4m3fn)
    tensors = {"emb.weight": weight, "head.weight": weight.clone()}
    tensors |= {"head.weight_scale": torch.tensor(9.0), "emb.input_scale": torch.tensor(9.0)}
    safetensors.torch.save_file(tensors | {k: torch.tensor(v) for k, v in others.items()}, path)
    return path


@pytest.mark.parametrize("scale", [0.3, [0.3], [[0.5], [3.0], [1e6]], [2.0, 3, 4], [[0.5, 3.0]]])
def test_the_scale_of_8_bit_floats_is_applied(client, command, tmp_path, scale):
    path = save_fp8(tmp_path / "t.safetensors", {"emb.weight_scale": scale})
    assert "times 'emb.weight_scale'" in command(client, "import", "t", path, "--key=emb.weight")
    factors = np.array(scale, "f4")
    expected = ROWS.astype("f4") * (factors[:, None] if factors.ndim == 1 else factors)
    assert rows_of(client.table("t")) == with_ids(range(3), expected)


@pytest.mark.parametrize(
    "others",
    [
        {"emb.weight_scale_inv": 0.5},
        {"emb.scale_weight": 0.5},
        {"scale": 0.5},
        {"emb.weight_scale": [[0.5], [2.0]]},
        {"emb.weight_scale": 127},
        {"emb.weight_scale": 0.5, "emb.weight_zero_point": 0.5},
    ],
)
def test_a_scale_that_is_not_clear_is_refused(client, command, tmp_path, others):
    path = save_fp8(tmp_path / "t.safetensors", others)
    with pytest.raises(embank.InvalidArgument, match=f"\n  {list(others)[-1]}"):
        command(client, "import", "t", path, "--key=emb.weight")
    assert client.tables() == []


@pytest.mark.parametrize(
    ("dtype", "zipped"),
    [("float32", False), ("float32", True), ("bfloat16", True), ("float8_e5m2", True)],
)
def test_a_nested_state_dict_imports(client, pt, dtype, zipped):
    view = torch.tensor(np.c_[ROWS, ROWS].T.copy()).to(getattr(torch, dtype)).T[:, 2:]
    model = {"emb.weight": torch.nn.Parameter(view), "head.weight": torch.ones(2, 2)}
    loop = []
    loop.append(loop)
    content = {"epoch": 3, "models": [model], "optimizer": {0: {"step": torch.ones(())}}, "x": loop}
    pt(content, "--key=models.0.emb.weight", _use_new_zipfile_serialization=zipped)
    assert rows_of(client.table("t")) == COUNTED


def test_a_bare_tensor_and_lists_of_ids_import(client, pt):
    vectors = torch.tensor(ROWS)
    with pytest.raises(embank.InvalidArgument, match=r"--ids none .*\n  words .*\n  items "):
        pt({"vectors": vectors, "words": ["a", "b\0", "c"], "items": IDS})
    for content, flags, expected in (
        (vectors, [], COUNTED),
        ({"vectors": vectors, "items": IDS}, ["--ids=items"], BY_ID),
        ({"vectors": vectors, "ids": ["a", "b\0", "c"]}, [], with_hashes(["a", "b\0", "c"], ROWS)),
    ):
        pt(content, *flags)
        assert rows_of(client.table("t")) == expected
        client.drop_table("t")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_pytorch_file_never_runs(pt, tmp_path, monkeypatch, zipped):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for content in ({"weight": torch.ones(1, 1), "x": Touch()}, torch.nn.Embedding(2, 2)):
        with pytest.raises(embank.InvalidArgument, match="code is never unpickled"):
            pt(content, _use_new_zipfile_serialization=zipped)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a.b": torch.ones(1, 1), "a": {"b": torch.zeros(1, 1)}}, "two entries have that key"),
        (torch.ones(2, 2, device="meta"), "meta device"),
        (torch.ones(1, 1).expand(2**40, 2), "expanded view"),
    ],
    ids=["one key twice", "meta", "expanded"],
)
def test_a_tensor_without_plain_values_is_refused(pt, content, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        pt(content)


def test_a_missing_library_names_its_extra(client, command, tmp_path, monkeypatch):
    torch.save(torch.ones(1), tmp_path / "t.pt")
    (tmp_path / "t.parquet").write_bytes(b"PAR1")
    for module, extra, name in (("torch", "torch", "t.pt"), ("pyarrow", "parquet", "t.parquet")):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module, None)
            with pytest.raises(embank.InvalidArgument, match=rf"install 'embank\[{extra}\]'"):
                command(client, "import", "t", tmp_path / name)


def test_hugging_face_folders_import(client, command, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 16, "max_position_embeddings": 6}
    config = transformers.BertConfig(vocab_size=9, num_attention_heads=1, **sizes)
    model = transformers.BertForMaskedLM(config)
    key = "bert.embeddings.word_embeddings.weight"
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    (tmp_path / "old").mkdir()
    torch.save(model.state_dict(), tmp_path / "old/pytorch_model.bin")
    expected = with_ids(range(9), model.get_input_embeddings().weight.detach().numpy())
    for folder in ("whole", "sharded", "old"):
        with pytest.raises(embank.InvalidArgument, match="--key must pick") as refusal:
            command(client, "import", "t", tmp_path / folder)
        _, *lines = str(refusal.value).splitlines()
        assert lines[0] == f"  {key}  (9, 4) of float32"
        assert len(lines) == 11
        command(client, "import", "t", tmp_path / folder, "--key", key)
        assert rows_of(client.table("t")) == expected
        client.drop_table("t")


def test_an_index_needs_only_the_file_of_the_tensor(client, command, tmp_path):
    def write_index(**files):
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))

    torch.save({"a": torch.tensor(ROWS)}, tmp_path / "1.bin")
    with pytest.raises(embank.InvalidArgument, match=r"name the file to import:\n  '1.bin'"):
        command(client, "import", "t", tmp_path)
    write_index(a="../1.bin")
    with pytest.raises(embank.DataLoss, match="no file of its folder"):
        command(client, "import", "t", tmp_path)
    write_index(a="1.bin", b="2.bin")
    with pytest.raises(embank.InvalidArgument, match="--key must pick"):
        command(client, "import", "t", tmp_path)
    with pytest.raises(embank.NotFound, match=r"'2\.bin' is missing"):
        command(client, "import", "t", tmp_path, "--key=b")
    command(client, "import", "t", tmp_path, "--key=a")
    assert rows_of(client.table("t")) == COUNTED
