"""Naming a file that is sound, but is no PyTorch model."""

import pickletools
import re
import zipfile

_HEAD = 2**16
# By how the file begins.
_SIGNATURES = {
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42\x72]": "an ONNX model",
    rb"\x89HDF\r\n": "an HDF5 file, such as a Keras model",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"GGUF": "a GGUF model",
    rb"CBM1": "a CatBoost model",
    rb"tree\r?\nversion=": "a LightGBM model",
    rb'\{(\s*"|L.{8})(learner|Config)': "an XGBoost model",
    rb"\s*(<\?xml.{,500})?<PMML": "a PMML model",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh\d|\xfd7zXZ|\x04\x22\x4d\x18": "a compressed file, such as joblib writes",
}
# By the name of a file in a zip archive.
_MEMBERS = {
    r"model\.weights\.h5": "a Keras model",
    r"schema\.json": "a scikit-learn model saved by skops",
    r"[^/]+\.npy": "an archive of NumPy arrays",
}
# By the first of these modules that a pickle names.
_LIBRARIES = {b"sklearn": "scikit-learn", b"xgboost": "XGBoost", b"lightgbm": "LightGBM", b"catboost": "CatBoost"}
TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # Begins what torch.save wrote before it wrote archives.


def other_format(path: str) -> str | None:
    """What the file is, as in "an ONNX model", if it is of a known format that dpaudit does not open."""
    with open(path, "rb") as stream:
        head = stream.read(_HEAD)
    if re.match(rb"....\0{4}\{", head, re.DOTALL):  # Safetensors begin with a length, which can look like anything.
        return None
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        return next((kind for member, kind in _MEMBERS.items() if any(re.fullmatch(member, n) for n in names)), None)
    if re.match(rb"\x80[\x02-\x05]", head) and TORCH_MAGIC not in head[:32]:
        return _pickled(path, head)
    return next((kind for start, kind in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


def _pickled(path: str, head: bytes) -> str | None:
    """The pickle is only scanned, never loaded."""
    if named := re.search(b"|".join(_LIBRARIES), head):
        return f"a pickled {_LIBRARIES[named[0]]} model"
    if b"joblib" in head:
        return "a joblib file"
    with open(path, "rb") as stream:
        try:
            for _ in pickletools.genops(stream):
                pass
        except ValueError:
            return None
    return "a Python pickle that torch.save did not write"
