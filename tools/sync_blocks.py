"""Copy each block that the scripts share from its owner into the scripts that carry it.

A block runs from `# >>> name (owner: script.py) ...` to `# <<< name`. Edit it in its owner, then run
`python tools/sync_blocks.py`.
"""

import re
import sys
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^# >>> (?P<name>\w+) \(owner: (?P<owner>[\w.]+)\).*?^# <<< (?P=name)$", re.M | re.S)


def with_owners_blocks(script: Path) -> str:
    def original(copy: re.Match[str]) -> str:
        for block in BLOCK.finditer(script.with_name(copy["owner"]).read_text()):
            if block["name"] == copy["name"]:
                return block[0]
        sys.exit(f"{script.name}: {copy['owner']} has no block called {copy['name']}")

    text = script.read_text()
    synced, blocks = BLOCK.subn(original, text)
    if len(re.findall(r"^# (>>>|<<<)", text, re.M)) != 2 * blocks:
        sys.exit(f"{script.name}: a block marker has no partner")
    return synced


def main(folder: Path = ROOT, check: bool = False) -> None:
    """Copy the shared blocks from their owners.

    Args:
        folder: where the scripts are
        check: change nothing, and fail if any copy differs from its owner
    """
    synced = {script: with_owners_blocks(script) for script in sorted(folder.glob("*.py"))}
    stale = [script for script, text in synced.items() if text != script.read_text()]
    if check and stale:
        sys.exit(f"out of date: {', '.join(script.name for script in stale)}; run tools/sync_blocks.py")
    for script in stale:
        script.write_text(synced[script])
        print("updated", script.name)


if __name__ == "__main__":
    tyro.cli(main)
