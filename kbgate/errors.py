"""The base exception for errors that a user can correct, and the error for an inference-only install."""

# The dependencies that the `serving` group of pyproject.toml omits, by module name.
SERVING_OMITTED_PACKAGES = {
    "onnx_ir": "onnx-ir",
    "onnxscript": "onnxscript",
    "pyarrow": "pyarrow",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "transformers": "transformers",
}


class KbgateError(Exception):
    """An expected error. Its message gives the cause, the location and a hint."""


def make_missing_packages_error(purpose: str, module: str = "torch") -> KbgateError:
    """Return the error for ``purpose``, which needs ``module``, a key of ``SERVING_OMITTED_PACKAGES``."""
    from importlib.util import find_spec

    if module == "pyarrow":
        return KbgateError(f"{purpose} needs pyarrow for Parquet, and it is not installed. Run `pip install pyarrow`.")
    packages = SERVING_OMITTED_PACKAGES.items()
    missing = ", ".join(package for name, package in packages if name != "pyarrow" and not find_spec(name))
    return KbgateError(
        f"{purpose} needs the training dependencies, and these are not installed: {missing}. "
        "Run `pip install .` in kbgate's directory for the full install."
    )
