"""The choice of JAX's build in `make install`, against mock devices."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "get_jax_requirement"
GOOGLE_NETWORK_CARD = ("0x1ae0", "0x0042")


@pytest.mark.parametrize(
    ("devices", "gpus", "expected"),
    [
        ([], None, "jax"),
        ([GOOGLE_NETWORK_CARD, ("0x8086", "0x005e")], None, "jax"),
        ([GOOGLE_NETWORK_CARD, ("0x1ae0", "0x005e")], None, "jax[tpu]"),
        ([("0x1ae0", "0x006f")], None, "jax[tpu]"),
        ([GOOGLE_NETWORK_CARD], "580.65.06, 9.0", "jax[cuda13]"),
        ([], "550.54.15, 9.0", "jax[cuda12]"),
        ([], "590.1, 12.0\n590.1, 7.0", "jax[cuda12]"),
    ],
)
def test_jax_build_matches_the_accelerator(tmp_path, devices, gpus, expected):
    for index, (vendor, device) in enumerate(devices):
        directory = tmp_path / "pci" / str(index)
        directory.mkdir(parents=True)
        (directory / "vendor").write_text(f"{vendor}\n")
        (directory / "device").write_text(f"{device}\n")
    mock = tmp_path / "nvidia-smi"
    mock.write_text(f"#!/bin/sh\necho '{gpus}'\n" if gpus else "#!/bin/sh\nexit 9\n")
    mock.chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    output = subprocess.check_output([SCRIPT, tmp_path / "pci"], env=environment, text=True)
    assert output.strip() == expected
