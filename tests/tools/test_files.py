import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from intent import IntentError, files
from lowering.ir.types import FROM_NUMPY

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f4")])
def test_npy_in_any_order(tmp_path, stored):
    path = tmp_path / "données: 12h30 ü.npy"
    np.save(path, stored)
    found = files.read_array(str(path), "x")
    assert found.dtype == np.float32 and found.flags.c_contiguous and (found == X).all()


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_members(tmp_path, suffix):
    path = tmp_path / f"my weights{suffix}"
    arrays = {"q": X, "layer.0:key": X + 1}
    np.savez_compressed(path, **arrays) if suffix == ".npz" else save_file(arrays, path)
    assert (files.read_array(str(path), "q") == X).all()
    assert (files.read_array(f"{path}:layer.0:key", "k") == X + 1).all()
    with pytest.raises(IntentError, match=r"no array 'layer.0:ky'.*such as layer.0:key"):
        files.read_array(f"{path}:layer.0:ky", "k")


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".npy", np.float32), (".npz", np.float32), (".safetensors", ml_dtypes.bfloat16)]
)
def test_bf16_keeps_its_values(tmp_path, suffix, dtype):
    path = tmp_path / f"out{suffix}"
    files.write_arrays(path, {"file": X.astype(ml_dtypes.bfloat16).T})
    found = files.read_array(str(path), "any")
    assert found.dtype == dtype and (found == X.T).all()


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
def test_every_dtype_in_safetensors(tmp_path, shape):
    path = tmp_path / "all.safetensors"
    arrays = {own.name: np.resize(X[::-1], shape).astype(dtype) for dtype, own in FROM_NUMPY.items()}
    save_file(arrays, path, {"format": "pt"})
    for name, stored in arrays.items():
        np.testing.assert_array_equal(files.read_array(str(path), name), stored, strict=True)


def test_a_dtype_that_the_language_lacks(tmp_path):
    header = b'{"x":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}'
    (path := tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(IntentError, match="cannot read"):
        files.read_array(str(path), "x")


def test_pickles_are_never_loaded(tmp_path):
    (tmp_path / "plain.npy").write_bytes(pickle.dumps(X))
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(X))
    for path in tmp_path.iterdir():
        with pytest.raises(IntentError, match="holds a pickle"):
            files.read_array(str(path), "x")


@pytest.mark.parametrize("suffix", files.ARRAY_FORMATS)
def test_a_file_cut_short_anywhere_is_an_error(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    files.write_arrays(path, {"x": X})
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(IntentError, match="cannot read"):
            files.read_array(str(path), "x")


def test_a_missing_file_gets_the_nearest_name(tmp_path):
    np.save(tmp_path / "queries.npy", X)
    with pytest.raises(IntentError, match=r"querys\.npy.*did you mean .*queries\.npy"):
        files.read_array(str(tmp_path / "querys.npy"), "q")
    with pytest.raises(IntentError, match="directory"):
        files.read_array(str(tmp_path), "q")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text(tmp_path, encoding):
    (tmp_path / "text").write_bytes("größe".encode(encoding))
    assert files.read_text(tmp_path / "text") == "größe"


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_write_keeps_the_link_and_the_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    files.write_text(link, "new")
    assert link.is_symlink() and real.read_text() == "new" and os.stat(real).st_mode & 0o777 == 0o600


@pytest.mark.parametrize("length", [2**64, True])
def test_a_header_with_an_impossible_length(tmp_path, length):
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (length,)})
        file.write(bytes(4))
    with pytest.raises(IntentError, match="its header has a length that is no valid size"):
        files.read_array(str(tmp_path / "x.npy"), "x")
