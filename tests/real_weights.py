"""Published checkpoints, for the tests that need real weights."""

import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder_of(repository):
    """Return the checkpoint's folder, or skip the test. ``EDGE0_TEST_MODEL`` stands in for the instruct model."""
    if repository == INSTRUCT and (folder := os.environ.get("EDGE0_TEST_MODEL")):
        return Path(folder)
    try:
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")
