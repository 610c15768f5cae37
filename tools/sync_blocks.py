"""Keep the blocks that the four scripts share identical, without losing an edit.

A block runs from `# >>> name (owner: script.py)` to `# <<< name CHECKSUM`. The checksum is that of
the block when it was last copied, so a copy that no longer matches it has been edited. An edit in
any one script is carried to the others, and two different edits are refused. To add a block to a
script, write its two marker lines with nothing between them. Your own copies of a script are left
alone.
"""

import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ("teacher_sac.py", "distill_student.py", "evaluate.py", "real_robot.py")
MARKER = re.compile(r"^ *# (>>>|<<<)", re.M)
BLOCK = re.compile(
    r"^(?P<indent> *)# >>> (?P<name>\w+) \(owner: (?P<owner>[\w.]+)\)[^\n]*\n"
    r"(?P<body>.*?)"
    r"^ *# <<< (?P=name)\b *(?P<checksum>\w*) *$",
    re.M | re.S,
)


@dataclass(frozen=True)
class Copy:
    script: str
    owner: str
    body: str
    last_checksum: str

    @property
    def edited(self) -> bool:
        return checksum(self.body) != self.last_checksum


def checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode()):08x}"


def find_copies(texts: dict[str, str]) -> dict[str, list[Copy]]:
    """Every script's copy of each block, by the block's name."""
    copies: dict[str, list[Copy]] = {}
    for script, text in texts.items():
        blocks = list(BLOCK.finditer(text))
        if len(MARKER.findall(text)) != 2 * len(blocks):
            sys.exit(f"error: a block marker in {script} has no partner")
        for block in blocks:
            copy = Copy(script, block["owner"], block["body"], block["checksum"])
            copies.setdefault(block["name"], []).append(copy)
    return copies


def newest_copy(name: str, copies: list[Copy]) -> Copy:
    """The edited copy if there is one, and otherwise the owner's."""
    filled = [copy for copy in copies if copy.body.strip()]
    owners = [copy for copy in filled if copy.script == copy.owner]
    if len(owners) != 1:
        sys.exit(f"error: the block {name} needs one owner, but has {len(owners)}")
    (owner,) = owners
    edited = [copy for copy in filled if copy.edited]
    if not edited:
        return owner
    if any(copy.last_checksum != owner.last_checksum for copy in edited):
        edited.append(owner)  # the edit began from another version, so the owner has changed too
    if len({copy.body for copy in edited}) > 1:
        scripts = " and ".join(sorted({copy.script for copy in edited}))
        sys.exit(f"error: the block {name} has different edits in {scripts}; make them agree")
    return edited[0]


def synchronised(texts: dict[str, str]) -> dict[str, str]:
    newest = {name: newest_copy(name, copies) for name, copies in find_copies(texts).items()}

    def rewrite(block: re.Match[str]) -> str:
        name = block["name"]
        source = newest[name]
        opening = f"{block['indent']}# >>> {name} (owner: {source.owner})\n"
        closing = f"{block['indent']}# <<< {name} {checksum(source.body)}"
        return opening + source.body + closing

    return {script: BLOCK.sub(rewrite, text) for script, text in texts.items()}


def main(folder: Path = ROOT, check: bool = False) -> None:
    """Carry an edit of a shared block to the other scripts.

    Args:
        folder: where the scripts are
        check: change nothing, and fail if a block has an edit that has not been carried
    """
    folder = folder.expanduser()
    present = [script for script in SCRIPTS if (folder / script).is_file()]
    if not present:
        sys.exit(f"error: {folder} holds none of the four scripts")
    before = {script: (folder / script).read_text(encoding="utf-8") for script in present}
    after = synchronised(before)
    stale = [script for script in present if after[script] != before[script]]
    if check and stale:
        sys.exit(f"out of date: {', '.join(stale)}; run tools/sync_blocks.py")
    for script in stale:
        # Renaming a finished file means that a full disk cannot cut a script short.
        partial = folder / f"{script}.partial"
        partial.write_text(after[script], encoding="utf-8")
        partial.chmod((folder / script).stat().st_mode)
        partial.replace(folder / script)
    print(f"updated {', '.join(stale)}" if stale else "the blocks agree")


if __name__ == "__main__":
    tyro.cli(main)
