"""Keep what was written for a release, and its interface, in tests/released/COMMIT.zip. Run it once per release."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEPT = ("examples/*", "docs/*.md", "tests/plugged.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit, describer = parser.parse_args().commit, ROOT / "scripts" / "describe_interface.py"
    path = ROOT / "tests" / "released" / f"{commit}.zip"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "-o", f"{folder}/all.zip", commit], cwd=ROOT, check=True)
        zipfile.ZipFile(f"{folder}/all.zip").extractall(folder)
        files = [file for pattern in KEPT for file in sorted(Path(folder).glob(pattern))]
        interface = subprocess.check_output([sys.executable, describer], env=os.environ | {"PYTHONPATH": folder})
        with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
            for file in files:
                archive.write(file, file.relative_to(folder))
            archive.write(describer, describer.name)
            archive.writestr("interface.json", interface)
    print(f"{path}: add its checksum to test_programs.py: {hashlib.sha256(path.read_bytes()).hexdigest()}")


if __name__ == "__main__":
    main()
